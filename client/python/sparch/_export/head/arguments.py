"""Finds the tensors in a model's arguments, and calls the model with others in their place."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from sparch._features import is_torchrec
from sparch.errors import ExportError


def map_leaves(name: str, value: Any, change: Callable[[str, Any], Any]) -> Any:
    """Applies `change` to each tensor, with the name of the parameter, key or field holding it."""
    if isinstance(value, torch.Tensor) or is_torchrec(value):
        return change(name, value)
    if isinstance(value, Mapping):
        return {key: map_leaves(str(key), item, change) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            item = map_leaves(field.name, getattr(value, field.name), change)
            object.__setattr__(changed, field.name, item)
        return changed
    if isinstance(value, list | tuple):
        names = getattr(value, "_fields", None) or [f"{name}_{i}" for i in range(len(value))]
        items = [map_leaves(each, item, change) for each, item in zip(names, value, strict=True)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise ExportError(f"example_inputs: {name} has the unsupported type {type(value).__name__}")


class Arguments:
    def __init__(self, model: nn.Module, example: Any) -> None:
        self.signature = inspect.signature(model.forward)
        try:
            if isinstance(example, Mapping):
                self.bound = self.signature.bind(**example)
            else:
                positional = example if type(example) is tuple else [example]
                self.bound = self.signature.bind(*positional)
        except TypeError as error:
            raise ExportError(f"example_inputs do not fit the model's forward: {error}") from None
        self.leaves: dict[str, Any] = {}
        self.call(lambda *_, **__: None, self.note)

    def note(self, name: str, leaf: Any) -> None:
        if self.leaves.setdefault(name, leaf) is not leaf:
            raise ExportError(f"example_inputs has two tensors named {name!r}")

    def copied_leaves(self) -> dict[str, Any]:
        """Returns the leaves on the CPU, for a model that may change them."""
        return {
            name: leaf.to(torch.device("cpu")) if is_torchrec(leaf) else leaf.detach().cpu().clone()
            for name, leaf in self.leaves.items()
        }

    def call(self, function: Callable[..., Any], change: Callable[[str, Any], Any]) -> Any:
        """Calls `function` with the example, in which `change` has replaced each leaf."""
        changed = self.signature.bind_partial()
        for name, value in self.bound.arguments.items():
            changed.arguments[name] = map_leaves(name, value, change)
        return function(*changed.args, **changed.kwargs)


class OpaqueIds:
    """A placeholder for bags of any length. A graph has no such input, so any use must fail."""

    device = torch.device("cpu")

    def __init__(self, name: str, **allowed: Any) -> None:
        self.name = name
        vars(self).update(allowed)

    def to(self, *_: Any, **__: Any) -> "OpaqueIds":
        return self

    long = contiguous = to

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ExportError(
            f"the model's forward uses {self.name} itself, but that has no row for each example. A "
            "KeyedJaggedTensor, or flat ids with offsets, must go straight to an embedding "
            "module, and only the lengths of sequences may be used too. "
            "If this is a wrapper for training, export the model inside it"
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()

    def __getitem__(self, key: Any) -> Any:
        return self.feature(key)

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        found = (each for each in [*args, *(kwargs or {}).values()] if isinstance(each, OpaqueIds))
        next(found, OpaqueIds("ids")).refuse()

    # By default the first three would succeed, and the others would fail with an unhelpful message.
    __eq__ = __ne__ = __bool__ = __len__ = __lt__ = __le__ = __gt__ = __ge__ = refuse
    __add__ = __sub__ = __mul__ = __mod__ = __floordiv__ = __and__ = refuse
