"""Finds the embedding modules inside a model, and refuses what cannot be reproduced."""

import sys
from collections.abc import Collection as Names
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from sparch._calls import names as listed
from sparch._export.formats import NAMES
from sparch.errors import ExportError


@dataclass
class Table:
    name: str
    key: str  # The weight's key in the model's state_dict.
    identity: tuple[int, int]  # Tied tables have the same identity.
    rows: int
    dim: int
    format: str | None = None  # Only a quantised module has a format.
    id_map: str | None = None  # The path of its managed-collision module.
    id_mapper: Any = None  # That module.

    @property
    def hashed(self) -> bool:
        return hasattr(self.id_mapper, "_hash_zch_identities")


@dataclass
class Lookup:
    feature: str
    key: str
    table: Table
    pooling: str
    weighted: bool = False
    padding_id: int | None = None
    position_weights: str | None = None  # Their key in the model's state_dict.
    max_length: int = 0
    padded: bool = False


@dataclass
class Collection:
    path: str
    module: nn.Module
    lookups: list[Lookup]
    plain: bool = False  # Whether it is PyTorch's own kind of embedding, and not TorchRec's.

    def error(self, why: str) -> ExportError:
        return refuse(self.path, self.module, why)


@dataclass
class Inventory:
    collections: list[Collection] = field(default_factory=list)
    # The groups of the model's KTRegroupAsDict modules, and the number of those modules.
    groups: list[tuple[str, list[str]]] = field(default_factory=list)
    regroups: int = 0


# The supported classes are named, not imported, so that a plain PyTorch model needs no TorchRec.
KINDS = {
    "torchrec.modules.embedding_modules": ["EmbeddingBagCollection", "EmbeddingCollection"],
    "torchrec.modules.fp_embedding_modules": ["FeatureProcessedEmbeddingBagCollection"],
    "torchrec.modules.mc_embedding_modules": [
        "ManagedCollisionEmbeddingBagCollection",
        "ManagedCollisionEmbeddingCollection",
    ],
    "torchrec.modules.regroup": ["KTRegroupAsDict"],
    "torchrec.quant.embedding_modules": [
        "FeatureProcessedEmbeddingBagCollection",
        "QuantManagedCollisionEmbeddingBagCollection",
        "QuantManagedCollisionEmbeddingCollection",
        "EmbeddingBagCollection",
        "EmbeddingCollection",
    ],
    "torch.nn": ["EmbeddingBag", "Embedding"],
}
# Any other module from these packages holds embeddings, or changes the ids or weights of a lookup.
UNSUPPORTED = (
    "fbgemm_gpu.",
    "torch.ao.nn.quantized.modules.embedding_ops",
    "torchrec.distributed.",
    "torchrec.modules.feature_processor",
    "torchrec.modules.fp_",
    "torchrec.modules.fused_",
    "torchrec.modules.hash_mc",
    "torchrec.modules.itep",
    "torchrec.modules.mc_",
    "torchrec.modules.pec_",
    "torchrec.quant.",
)


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def refuse(path: str, module: nn.Module, why: str) -> ExportError:
    return ExportError(f"cannot export {path or 'the module'} ({type(module).__name__}): {why}")


def check_unchanged(path: str, module: nn.Module, base: type[nn.Module]) -> None:
    if type(module).forward is not base.forward or "forward" in vars(module):
        raise refuse(path, module, f"its forward is not that of {base.__name__}")
    for inner in module.modules():
        if inner._forward_hooks or inner._forward_pre_hooks or hasattr(inner, "parametrizations"):
            raise refuse(path, module, "a hook or a parametrisation may change its results")


def kind_of(path: str, module: nn.Module, traced: bool = False) -> str | None:
    """A trace sees what a plain embedding's subclass or hooks do, so with `traced` they may."""
    for package, names in KINDS.items():
        for name in names:
            base = getattr(sys.modules.get(package), name, None)
            if base is not None and isinstance(module, base):
                if not traced or package != "torch.nn" or hasattr(module, "parametrizations"):
                    check_unchanged(path, module, base)
                return name
    if any(parent.__module__.startswith(UNSUPPORTED) for parent in type(module).__mro__):
        sharded = type(module).__module__.startswith("torchrec.distributed.")
        hint = "; export the unsharded model on the meta device, with checkpoint=" * sharded
        raise refuse(path, module, "sparch cannot reproduce this kind of module" + hint)
    return None


def plain_table(path: str, module: Any, name: str) -> Table:
    if module.max_norm is not None:
        raise refuse(path, module, "max_norm changes rows as they are read")
    return Table(name, join(path, "weight"), (id(module.weight), 0), *module.weight.shape)


def collection_lookups(path: str, module: Any) -> list[Lookup]:
    """Returns the lookups of a float or quantised EmbeddingBagCollection or EmbeddingCollection."""
    pooled = hasattr(module, "embedding_bags")
    holder = "embedding_bags" if pooled else "embeddings"
    configs = module.embedding_bag_configs() if pooled else module.embedding_configs()
    quantised = hasattr(module, "output_dtype")
    if quantised and not module.output_dtype().is_floating_point:
        raise refuse(path, module, f"its outputs are {module.output_dtype()}")
    features = [feature for config in configs for feature in config.feature_names]
    lookups = []
    for config in configs:
        inner, inner_path = getattr(module, holder)[config.name], join(path, holder, config.name)
        if getattr(config, "use_virtual_table", False):
            raise refuse(path, module, f"table {config.name} is a virtual table")
        if not quantised:
            table = plain_table(inner_path, inner, config.name)
            check_unchanged(inner_path, inner, nn.EmbeddingBag if pooled else nn.Embedding)
            if pooled and (inner.mode.upper(), inner.padding_idx) != (config.pooling.name, None):
                raise refuse(inner_path, inner, "its mode or padding_idx differs from its config")
        elif config.data_type.name in NAMES:
            rows, key = inner.weight.shape[0], join(inner_path, "weight")
            dim, row_format = config.embedding_dim, config.data_type.name
            table = Table(config.name, key, (id(inner), 0), rows, dim, row_format)
        else:
            raise refuse(path, module, f"table {config.name} is {config.data_type.name}")
        for feature in config.feature_names:
            key = f"{feature}@{config.name}" if features.count(feature) > 1 else feature
            pooling = config.pooling.name if pooled else "NONE"
            lookups.append(Lookup(feature, key, table, pooling, pooled and module.is_weighted()))
    return lookups


def add_position_weights(path: str, processors: Any, lookups: list[Lookup]) -> None:
    """Position weights replace the request's weights. A feature that has none gets weight 1."""
    kinds = sys.modules["torchrec.modules.feature_processor_"]
    if type(processors).__name__ == "FeatureProcessorDictWrapper":
        path, processors = join(path, "_feature_processors"), processors._feature_processors
    for lookup in (lookup for lookup in lookups if lookup.weighted):
        lookup.weighted = False
        if isinstance(processors, nn.ModuleDict):
            if lookup.feature not in processors:
                continue
            inner, base = processors[lookup.feature], kinds.PositionWeightedModule
            inner_path, key = join(path, lookup.feature), "position_weight"
        else:
            inner, base = processors, kinds.PositionWeightedModuleCollection
            inner_path, key = path, f"position_weights.{lookup.feature}"
        if not isinstance(inner, base):
            raise refuse(inner_path, inner, "position weights are the only supported processors")
        check_unchanged(inner_path, inner, base)
        if inner is not processors or lookup.feature in processors.position_weights:
            lookup.position_weights = join(inner_path, key)


def add_id_maps(path: str, collection: Any, lookups: list[Lookup]) -> None:
    path, modules = join(path, "_managed_collision_modules"), collection._managed_collision_modules
    base = sys.modules["torchrec.modules.mc_modules"].MCHManagedCollisionModule
    if list(modules) != list(dict.fromkeys(lookup.table.name for lookup in lookups)):
        why = "its modules are not in table order, so TorchRec pairs them wrongly"
        raise refuse(path, collection, why)
    for lookup in lookups:
        if lookup.key != lookup.feature:
            why = f"feature {lookup.feature!r} feeds several tables, but is mapped only once"
            raise refuse(path, collection, why)
        table = lookup.table
        inner, table.id_map = modules[table.name], join(path, table.name)
        table.id_mapper, table.identity = inner, (table.identity[0], id(inner))
        if table.hashed:
            hashed = sys.modules["torchrec.modules.hash_mc_modules"].HashZchManagedCollisionModule
            check_unchanged(table.id_map, inner, hashed)
            if inner._no_bag and inner._disable_fallback:
                raise refuse(table.id_map, inner, "with no_bag, its lengths do not fit its ids")
            if inner.is_sharded:
                raise refuse(table.id_map, inner, "it is one shard of an id map")
            continue
        if not isinstance(inner, base):
            raise refuse(
                table.id_map, inner, "only sorted (MCH) and hashed (MPZCH) id maps are supported"
            )
        check_unchanged(table.id_map, inner, base)
        if inner._input_hash_func is not None:
            raise refuse(table.id_map, inner, "input_hash_func is Python code")
        if inner._output_global_offset != 0:
            raise refuse(table.id_map, inner, "it is one shard of an id map")


def torchrec_lookups(path: str, module: Any) -> list[Lookup]:
    wrapped = ("_embedding_module", "_embedding_bag_collection")
    inner_name = next((name for name in wrapped if name in module._modules), "")
    inner = module._modules[inner_name] if inner_name else module
    plain = KINDS["torchrec.modules.embedding_modules"]
    if inner_name and kind_of(join(path, inner_name), inner) not in plain:
        raise refuse(join(path, inner_name), inner, "it is not a plain collection")
    lookups = collection_lookups(join(path, inner_name), inner)
    for name in ("_feature_processors", "feature_processor"):
        if name in module._modules:
            add_position_weights(join(path, name), module._modules[name], lookups)
    if (name := "_managed_collision_collection") in module._modules:
        add_id_maps(join(path, name), module._modules[name], lookups)
    return lookups


def plain_lookups(
    path: str, module: Any, features: Sequence[str], weighted: Names[str]
) -> list[Lookup]:
    pooled = isinstance(module, nn.EmbeddingBag)
    if pooled and module.mode == "max":
        raise refuse(path, module, 'its mode is "max"')
    table = plain_table(path, module, path or "embedding")
    pooling = module.mode.upper() if pooled else "NONE"
    # nn.Embedding returns its padding row like any other.
    padding_id = module.padding_idx if pooled else None
    return [Lookup(name, name, table, pooling, name in weighted, padding_id) for name in features]


def walk(
    path: str, module: nn.Module, exclude: Names[str], traced: bool
) -> Iterator[tuple[str, Any, str]]:
    if path in exclude:
        return
    if kind := kind_of(path, module, traced):
        yield path, module, kind
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(join(path, name), child, exclude, traced)


def find(
    model: nn.Module,
    exclude: Names[str],
    features: Mapping[str, Sequence[str]],
    weighted: Names[str],
    traced: bool = False,
) -> Inventory:
    """With `traced`, a trace will find the tables that no module holds."""
    paths = {path for path, _ in model.named_modules(remove_duplicate=False)}
    if unknown := set(exclude) - paths - tensors_of(model).keys():
        raise ExportError(f"exclude: the model has no module {sorted(unknown)}")
    modules = list(walk("", model, exclude, traced))
    plain = [path for path, _, kind in modules if kind in ("EmbeddingBag", "Embedding")]
    if unknown := set(features) - set(plain):
        raise ExportError(f"features: {sorted(unknown)} are not among the nn embeddings, {plain}")
    endings = [path.rsplit(".", 1)[-1] for path in plain]

    found, seen = Inventory(), set()
    for path, module, kind in modules:
        if path in plain:
            ending = path.rsplit(".", 1)[-1]
            own = ending if endings.count(ending) == 1 and not ending.isdigit() else path
            names = listed(features.get(path, [own or "input"]))
            lookups = plain_lookups(path, module, names, weighted)
            found.collections.append(Collection(path, module, lookups, plain=True))
        elif id(module) in seen:
            continue
        elif kind == "KTRegroupAsDict":
            found.groups += zip(module._keys, module._groups, strict=True)
            found.regroups += 1
        else:
            found.collections.append(Collection(path, module, torchrec_lookups(path, module)))
        seen.add(id(module))
    if not found.collections and not traced:
        raise ExportError(f"{type(model).__name__} has no embedding modules")
    return found


def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the model's state_dict, without running hooks or reading rows."""
    parameters = model.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(model.named_buffers(remove_duplicate=False))}
