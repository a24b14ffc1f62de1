"""Runs the user's own forward on real inputs. Only the lookups may be answered from elsewhere."""

import functools
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from sparch._export import modules
from sparch._export.cross_check import eval_copy
from sparch._export.head.arguments import Arguments
from sparch._export.head.calls import EmbeddingCall, EmbeddingCalls
from sparch._export.head.copies import Function, Weights, replaced
from sparch._export.refusals import refusing
from sparch.errors import ExportError

Outputs = dict[str, torch.Tensor]
# It takes a lookup and its feature's JaggedTensor, and returns the values and the lengths.
Answer = Callable[[modules.Lookup, Any], tuple[torch.Tensor, torch.Tensor]]


def name_outputs(result: Any) -> Outputs:
    if isinstance(result, Mapping):
        named = {str(name): value for name, value in result.items()}
    elif isinstance(result, list | tuple):
        names = getattr(result, "_fields", None) or [f"score_{i}" for i in range(len(result))]
        named = dict(zip(names, result, strict=True))
    else:
        named = {"score": result}
    for name, value in named.items():
        if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.ndim > 3:
            raise ExportError(
                f"the model's output {name!r} must be a float tensor of up to three dimensions; "
                "if this is a wrapper for training, export the model inside it"
            )
    return {name: value.float() for name, value in named.items()}


def as_returned(collection: modules.Collection, result: Any) -> Any:
    return (result, None) if "ManagedCollision" in type(collection.module).__name__ else result


def answered(collection: modules.Collection, answer: Answer) -> Function:
    """Returns a function that stands for a TorchRec collection, and returns the same types."""

    def forward(features: Any) -> Any:
        torchrec = sys.modules["torchrec"]
        parts = {x.key: answer(x, features[x.feature]) for x in collection.lookups}
        if collection.lookups[0].pooling == "NONE":
            result = {key: torchrec.JaggedTensor(v, lengths=n) for key, (v, n) in parts.items()}
        else:
            widths = [lookup.table.dim for lookup in collection.lookups]
            values = torch.cat([values for values, _ in parts.values()], 1)
            result = torchrec.KeyedTensor(list(parts), widths, values)
        return as_returned(collection, result)

    return forward


def unchanged(collection: modules.Collection) -> Function:
    return lambda *args, **kwargs: eval_copy(collection.module)(*args, **kwargs)


@dataclass
class Subject:
    """The model that is being exported."""

    model: nn.Module
    found: modules.Inventory
    arguments: Arguments
    weights: Weights
    exclude: Collection[str]

    @functools.cached_property
    def table_keys(self) -> set[str]:
        """These tensors become tables if the model looks its inputs up in them."""
        excluded = tuple(f"{path}." for path in self.exclude)
        return {
            key
            for key, own in self.weights.own.items()
            if own.ndim == 2 and own.is_floating_point() and not f"{key}.".startswith(excluded)
        }

    def run(
        self,
        leaves: Mapping[str, Any],
        stand_in: Callable[[modules.Collection], Function],
        mode: Callable[[nn.Module], EmbeddingCalls],
    ) -> Outputs:
        """`stand_in` gives the function for each TorchRec collection."""
        functions = {id(c.module): stand_in(c) for c in self.found.collections if not c.plain}
        model = replaced(self.model, functions, self.weights.tensors)
        with torch.no_grad(), mode(model):
            return name_outputs(self.arguments.call(model, lambda name, _: leaves[name]))


@dataclass(frozen=True)
class FlatBags:
    """Names the inputs that go to an EmbeddingBag as flat ids with offsets."""

    ids: str
    offsets: str
    weights: str | None
    has_last_offset: bool


@dataclass
class FirstLook:
    """What one run on the example shows. All rows of all tables are zeros in it."""

    outputs: Outputs = field(default_factory=dict)
    # These are the keys of tables, each with an input that goes to it as it is.
    direct: list[tuple[str, str]] = field(default_factory=list)
    flat_bags: dict[str, FlatBags] = field(default_factory=dict)
    # The keys of the tensors that it uses other than by looking rows up.
    used: set[str] = field(default_factory=set)


class Looking(EmbeddingCalls):
    def __init__(
        self, model: nn.Module, subject: Subject, leaves: Mapping[str, Any], look: FirstLook
    ) -> None:
        super().__init__(model, subject.table_keys, self.zeros)
        weights = subject.weights
        # A checkpoint's tensors replace these, but only in the modules' own attributes.
        self.stale = {id(weights.own[key]): key for key in weights.tensors if weights.checkpoint}
        self.look = look
        # Each entry holds its tensor, so that no other can get the same id.
        self.inputs = {id(leaf): (name, leaf) for name, leaf in leaves.items()}

    def name_of(self, tensor: Any) -> str | None:
        return self.inputs.get(id(tensor), (None,))[0]

    def other(self, func: Any, args: Any, kwargs: Any) -> Any:
        operands = [*map(id, tree_leaves((args, kwargs)))]
        stale = [self.stale[each] for each in operands if each in self.stale]
        # One that has running statistics is in eval mode in a copy of the model.
        trains = func is nn.functional.batch_norm and args[1] is not None and kwargs.get("training")
        if stale or trains:
            raise ExportError(
                f"forward reaches {stale[0] if stale else 'a batch norm in training mode'} through "
                "a plain list, dict or closure; hold it in an nn.ModuleList or nn.ModuleDict"
            )
        result = func(*args, **kwargs)
        if any(isinstance(each, torch.Tensor) for each in tree_leaves(result)):
            self.look.used.update(self.keys[each] for each in operands if each in self.keys)
            keeps = getattr(func, "__name__", "") in ("to", "long", "contiguous")
            if keeps and (name := self.name_of(args[0])):
                self.inputs[id(result)] = name, result
        return result

    def zeros(self, call: EmbeddingCall) -> torch.Tensor:
        if name := self.name_of(call.ids):
            self.look.direct.append((call.key, name))
        offsets, weights = map(call.arguments.get, ("offsets", "per_sample_weights"))
        if offsets is not None:
            given = [self.name_of(each) for each in (offsets, weights)]
            if not (name and given[0]) or (weights is not None and not given[1]):
                raise ExportError(
                    "flat ids, their offsets and their weights must go straight from the model's "
                    "inputs to an EmbeddingBag; computed ids need the shape [rows, length]"
                )
            last = call.arguments["include_last_offset"]
            self.look.flat_bags[name] = FlatBags(name, given[0], given[1], last)
        table = call.arguments["weight"]
        rows = torch.zeros(1, table.shape[1], dtype=table.dtype)
        return call.run(input=torch.zeros_like(call.ids), weight=rows, padding_idx=None)


def first_look(subject: Subject) -> FirstLook:
    def zeros(lookup: modules.Lookup, bags: Any) -> tuple[torch.Tensor, torch.Tensor]:
        rows = len(bags.values() if lookup.pooling == "NONE" else bags.lengths())
        return torch.zeros(rows, lookup.table.dim), bags.lengths()

    look, leaves = FirstLook(), subject.arguments.copied_leaves()
    with refusing("the model's forward fails on example_inputs"):
        look.outputs = subject.run(
            leaves,
            lambda collection: answered(collection, zeros),
            lambda model: Looking(model, subject, leaves, look),
        )
    return look
