"""Finds out which optimizer trains each table."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from sparch._export.config import choice, per_name
from sparch._export.modules import Inventory
from sparch._export.state import PARTS
from sparch.errors import ExportError

UNKNOWN = "OPTIMIZER_UNKNOWN"
# These are classes of torch.optim and torchrec.optim. A subclass may have other state.
CLASSES = {"SGD": "SGD", "RowWiseAdagrad": "ROWWISE_ADAGRAD", "Adagrad": "ADAGRAD", "Adam": "ADAM"}
# These are members of FBGEMM's EmbOptimType.
FUSED = {
    "SGD": "SGD",
    "EXACT_SGD": "SGD",
    "ROWWISE_ADAGRAD": "ROWWISE_ADAGRAD",
    "EXACT_ROWWISE_ADAGRAD": "ROWWISE_ADAGRAD",
    "EXACT_ADAGRAD": "ADAGRAD",
    "ADAM": "ADAM",
}


def fused_params_of(module: nn.Module, given: Any) -> Mapping[str, Any]:
    """Returns the fused_params of `module`. `given` is one dict for all modules, or sharders."""
    if isinstance(given, Mapping):
        return {} if isinstance(module, nn.Embedding | nn.EmbeddingBag) else given
    sharders = given if isinstance(given, list | tuple) else [given]
    if not all(hasattr(sharder, "module_type") for sharder in sharders):
        raise ExportError(f"fused_params must be a dict, or one or more sharders, not {given!r}")
    by_type = {sharder.module_type: sharder for sharder in sharders}
    outermost = next((by_type[type(m)] for m in module.modules() if type(m) in by_type), None)
    return getattr(outermost, "fused_params", None) or {}


def has_counters(name: str, params: Mapping[str, Any]) -> bool:
    """Some of FBGEMM's options add state to each row."""
    if name == "ROWWISE_ADAGRAD":
        decay = getattr(params.get("weight_decay_mode"), "name", None)
        return decay in ("COUNTER", "COWCLIP", "DECOUPLE_GLOBAL")
    return name == "ADAM" and bool(params.get("use_rowwise_bias_correction"))


def optimizer_of(weight: Any, fused_params: Mapping[str, Any]) -> str:
    """As in TorchRec, the weight's own optimizer wins over the sharder's."""
    classes = getattr(weight, "_optimizer_classes", [])
    own: Mapping[str, Any] = next(iter(getattr(weight, "_optimizer_kwargs", [])), {})
    params = {**fused_params, **own}
    if classes and "optimizer" not in own:
        stock = classes[0].__module__.startswith(("torch.optim.", "torchrec.optim."))
        name = CLASSES.get(classes[0].__name__) if stock else None
    else:
        name = FUSED.get(getattr(params.get("optimizer"), "name", ""))
    return UNKNOWN if name is None or len(classes) > 1 or has_counters(name, params) else name


def set_optimizers(
    config: Any, found: Inventory, weights: Mapping[str, Any], fused_params: Any, optimizer: Any
) -> None:
    """Fills in the `optimizer` of each table of `config`."""
    seen: dict[str, set[str]] = {table.name: set() for table in config.tables}
    for collection in found.collections:
        params = {} if fused_params is None else fused_params_of(collection.module, fused_params)
        for lookup in collection.lookups:
            seen[lookup.table.name].add(optimizer_of(weights[lookup.table.key], params))
    stated = per_name("optimizer", optimizer, seen)
    for table in config.tables:
        if table.name in stated:
            name = choice("optimizer", stated[table.name], [*PARTS, "UNKNOWN"])
        else:
            # Tied tables may disagree.
            name = seen[table.name].pop() if len(seen[table.name]) == 1 else UNKNOWN
        table.optimizer = name if name in PARTS else UNKNOWN
