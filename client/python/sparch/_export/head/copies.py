"""Makes copies of a model that share its weights, so that export never changes the model itself."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from sparch._export import modules
from sparch._export.sources import COMPILED, Source
from sparch.errors import ExportError

Function = Callable[..., Any]


class Replacement(nn.Module):
    """Calls a function, and otherwise looks like the module that it replaces."""

    def __init__(self, original: nn.Module, function: Function) -> None:
        super().__init__()
        vars(self).update(_hidden=lambda: original, forward=function)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattr__(name)
        return getattr(vars(self)["_hidden"](), name)


def replaced(
    model: nn.Module,
    functions: Mapping[int, Function],
    tensors: Mapping[str, torch.Tensor],
    path: str = "",
) -> nn.Module:
    """Returns an eval-mode copy that calls `functions` by module id, and has `tensors` by key."""
    if id(model) in functions:
        return Replacement(model, functions[id(model)])
    clone = copy.copy(model)
    children = {
        name: None
        if child is None
        else replaced(child, functions, tensors, modules.join(path, name))
        for name, child in model._modules.items()
    }
    vars(clone).update(_modules=children, training=False, _compiled_call_impl=None)
    for kind in ("_parameters", "_buffers"):
        own = vars(model)[kind].items()
        vars(clone)[kind] = {n: tensors.get(modules.join(path, n), tensor) for n, tensor in own}
    if isinstance(clone, nn.RNNBase):
        clone._init_flat_weights()
    return clone


def uncompiled(model: nn.Module, seen: dict[int, nn.Module] | None = None) -> nn.Module:
    """Returns the model without the wrappers that torch.compile puts around modules."""
    seen = {} if seen is None else seen
    while (inner := model._modules.get(COMPILED)) is not None:
        model = inner
    if id(model) not in seen:
        children = {n: m if m is None else uncompiled(m, seen) for n, m in model._modules.items()}
        seen[id(model)] = model if children == model._modules else copy.copy(model)
        if seen[id(model)] is not model:
            vars(seen[id(model)])["_modules"] = children
    return seen[id(model)]


class Weights:
    """Has the tensors of a model that lie outside its TorchRec collections."""

    def __init__(
        self, model: nn.Module, found: modules.Inventory, checkpoint: tuple[Source, str] | None
    ) -> None:
        """`checkpoint` has the weights, under a prefix, if the model does not."""
        self.checkpoint = checkpoint
        inside = {id(m) for c in found.collections if not c.plain for m in c.module.modules()}
        self.own: dict[str, torch.Tensor] = {}
        # These replace the model's own in each copy.
        self.tensors: dict[str, torch.Tensor] = {}
        tables = {lookup.table.key for c in found.collections if c.plain for lookup in c.lookups}
        for path, module in model.named_modules(remove_duplicate=False):
            for name, own in {**module._parameters, **module._buffers}.items():
                if own is None or id(module) in inside:
                    continue
                self.own[key := modules.join(path, name)] = own
                if key in tables and checkpoint is None and own.device.type == "cpu":
                    self.set(key, own.detach())  # Tied modules then have tensors of their own.
                elif key in tables:
                    self.set(key, torch.zeros((), dtype=own.dtype).expand(own.shape))
                elif checkpoint is not None and name == "num_batches_tracked":
                    self.set(key, torch.tensor(0))  # It plays no part in eval mode.
                elif checkpoint is not None and name not in module._non_persistent_buffers_set:
                    self.load(key)
                elif own.device.type != "cpu":
                    raise ExportError(f"the head's {key} must be on the CPU, not on {own.device}")

    def set(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        is_parameter = isinstance(self.own[key], nn.Parameter)
        self.tensors[key] = nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
        return tensor

    def load(self, key: str) -> torch.Tensor:
        """Gives the copies a tensor's real values. Until then, a table stored elsewhere is 0."""
        own = self.own[key]
        if self.checkpoint is None:
            return self.set(key, own.detach().cpu())
        source, stored = self.checkpoint[0], self.checkpoint[1] + key
        if stored not in source.names or source.spec(stored).shape != own.shape or not own.ndim:
            raise ExportError(
                f"the head needs {stored}, of the shape {list(own.shape)}, which cannot be "
                "read from the checkpoint; load the model, and leave out checkpoint="
            )
        return self.set(key, source.read(stored).to(own.dtype))
