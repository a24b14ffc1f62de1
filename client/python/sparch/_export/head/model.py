"""A model without its embedding modules, which takes their results as inputs."""

import copy
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sparch._export import modules
from sparch._export.cross_check import eval_copy
from sparch._export.head import portable
from sparch._export.head.arguments import Arguments, OpaqueIds
from sparch._export.head.graph import MAPPING
from sparch.errors import ExportError


@dataclass(frozen=True)
class LookupInput:
    """An input of the head that is one lookup's result."""

    collection: str
    key: str
    dim: int
    request_only: bool
    sequence: bool
    padded_length: int = 0


@dataclass(frozen=True)
class Lengths:
    of: LookupInput


# A string is a dense feature, or MAPPING.
Input = LookupInput | Lengths | str
Feed = Callable[[Input], torch.Tensor]
Call = Callable[..., Any]


class Replacement(nn.Module):
    """Calls a function, and otherwise looks like the module that it replaces."""

    def __init__(self, original: nn.Module, function: Call) -> None:
        super().__init__()
        vars(self).update(_hidden=lambda: original, forward=function)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattr__(name)
        return getattr(vars(self)["_hidden"](), name)


def replaced(model: nn.Module, functions: Mapping[int, Call]) -> nn.Module:
    """Returns an eval-mode copy that shares the weights, and calls `functions` by module id."""
    if id(model) in functions:
        return Replacement(model, functions[id(model)])
    clone = copy.copy(model)
    children = {
        name: None if child is None else replaced(child, functions)
        for name, child in model._modules.items()
    }
    tensors = {"_parameters": dict(model._parameters), "_buffers": dict(model._buffers)}
    vars(clone).update(tensors, _modules=children, training=False)
    return clone


def name_outputs(result: Any) -> dict[str, torch.Tensor]:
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


def feature_lookup(collection: modules.Collection, name: str) -> modules.Lookup:
    """Returns the lookup of a plain embedding module that is given the input `name`."""
    named = [each for each in collection.lookups if each.feature == name] or collection.lookups
    if len(named) > 1:
        raise collection.error(f"its input {name!r} is not named as one of its features")
    return named[0]


class HeadModel:
    def __init__(
        self,
        model: nn.Module,
        found: modules.Inventory,
        arguments: Arguments,
        request_only: Collection[str],
    ) -> None:
        self.original, self.found, self.arguments = model, found, arguments
        self.request_only = request_only
        # A model that takes the mapping repeats its request-only rows itself.
        self.takes_mapping = MAPPING in arguments.leaves
        functions = {id(c.module): self.lookups_of(c) for c in found.collections}
        for module in model.modules():
            if type(module).__name__ == "KTRegroupAsDict":
                functions[id(module)] = self.regroup_of(module)
        self.module = replaced(model, functions)
        # The remaining attributes belong to the current run.
        self.feed: Feed
        self.unexpanded = True
        self.given: dict[tuple[str, str], str] = {}
        self.dense_args: dict[str, torch.Tensor] = {}

    def run(self, feed: Feed, unexpanded: bool) -> dict[str, torch.Tensor]:
        """Runs the head. With `unexpanded`, request-only inputs have one row per request."""
        # The inputs are copied, because the model may change them in place.
        self.feed = lambda input_: feed(input_).clone()
        self.unexpanded, self.given = unexpanded, {}
        try:
            with portable.portable_operators():
                return name_outputs(self.arguments.call(self.module, self.argument))
        finally:
            del self.feed
            self.dense_args.clear()

    def request_of(self, request_only: bool) -> torch.Tensor | None:
        """Returns the request of each candidate, or None if the rows need not be repeated."""
        repeated = request_only and self.unexpanded and not self.takes_mapping
        return self.feed(MAPPING) if repeated else None

    def rows(self, input_: Input, request_only: bool) -> torch.Tensor:
        request_of = self.request_of(request_only)
        values = self.feed(input_)
        return values if request_of is None else values.index_select(0, request_of)

    def sequences(self, input_: LookupInput) -> Any:
        values, lengths = self.feed(input_), self.feed(Lengths(input_))
        return portable.jagged_tensor(values, lengths, self.request_of(input_.request_only))

    def argument(self, name: str, example: Any) -> Any:
        if name == MAPPING:
            return self.feed(MAPPING)
        if name in self.arguments.dense:
            values = self.rows(name, name in self.request_only).to(example.dtype)
            shape = example.shape[1:]
            self.dense_args[name] = values if example.ndim == 2 else values.reshape(-1, *shape)
            return self.dense_args[name]
        if isinstance(example, torch.Tensor):
            return OpaqueIds(name, example=example)
        return OpaqueIds(name, example=example, keys=example.keys, feature=self.feature)

    def feature(self, name: str) -> OpaqueIds:
        for collection in self.found.collections:
            for lookup in collection.lookups:
                if lookup.feature == name and lookup.pooling == "NONE":
                    embedding = self.input_for(collection, lookup)
                    lengths = self.rows(Lengths(embedding), embedding.request_only)
                    offsets = portable.offsets_of(lengths)
                    return OpaqueIds(
                        f"the ids of {name!r}", lengths=lengths.clone, offsets=offsets.clone
                    )
        return OpaqueIds(f"feature {name!r}")

    def input_for(
        self, collection: modules.Collection, lookup: modules.Lookup, padded_length: int = 0
    ) -> LookupInput:
        request_only, sequence = lookup.feature in self.request_only, lookup.pooling == "NONE"
        dim = lookup.table.dim
        return LookupInput(collection.path, lookup.key, dim, request_only, sequence, padded_length)

    def check_input(self, collection: modules.Collection, key: str, ids: Any) -> None:
        if not isinstance(ids, OpaqueIds) or "example" not in vars(ids):
            raise collection.error(
                "its ids are not one of the model's inputs; "
                "if it belongs to the head, name it in exclude="
            )
        if self.given.setdefault((collection.path, key), ids.name) != ids.name:
            raise collection.error(f"two inputs would both be {key!r}")

    def check_weights(
        self, collection: modules.Collection, lookup: modules.Lookup, weights: Any
    ) -> None:
        if (weights is not None) != lookup.weighted:
            why = f"weighted= must name {lookup.feature!r} exactly if it gets per_sample_weights"
            raise collection.error(why)
        if weights is None or isinstance(weights, OpaqueIds):
            return
        name = next((name for name, tensor in self.dense_args.items() if tensor is weights), None)
        if name is None:
            raise collection.error("its per_sample_weights are not one of the model's inputs")
        # This input is not a dense feature. From the next run on, any other use of it fails.
        self.arguments.dense.pop(name, None)

    def lookups_of(self, collection: modules.Collection) -> Call:
        def plain(input: Any, offsets: Any = None, per_sample_weights: Any = None) -> torch.Tensor:
            lookup = feature_lookup(collection, getattr(input, "name", "") or "")
            self.check_input(collection, lookup.key, input)
            if offsets is not None:
                self.check_input(collection, f"the offsets of {lookup.key}", offsets)
            self.check_weights(collection, lookup, per_sample_weights)
            shape = input.example.shape[1:] if lookup.pooling == "NONE" else None
            embedding = self.input_for(collection, lookup, 0 if shape is None else math.prod(shape))
            values = self.rows(embedding, embedding.request_only)
            return values if shape is None else values.reshape(-1, *shape, embedding.dim)

        def torchrec(features: Any) -> Any:
            inputs = [self.input_for(collection, lookup) for lookup in collection.lookups]
            self.check_input(collection, inputs[0].key, features)
            if inputs[0].sequence:
                result = {x.key: self.sequences(x) for x in inputs}
            elif self.takes_mapping and len({x.request_only for x in inputs}) > 1:
                why = f"with {MAPPING}, it cannot mix request-only and other features"
                raise collection.error(why)
            else:
                parts = {x.key: self.rows(x, x.request_only) for x in inputs}
                result = portable.keyed_tensor(parts)
            returns_pair = "ManagedCollision" in type(collection.module).__name__
            return (result, None) if returns_pair else result

        return plain if isinstance(collection.module, nn.Embedding | nn.EmbeddingBag) else torchrec

    @staticmethod
    def regroup_of(module: Any) -> Call:
        def regroup(keyed_tensors: Any) -> dict[str, torch.Tensor]:
            groups = portable.regroup(keyed_tensors, module._groups)
            return dict(zip(module._keys, groups, strict=True))

        return regroup

    def run_original(self) -> tuple[dict[Input, torch.Tensor], dict[str, torch.Tensor]]:
        """Runs the whole model on the example, and returns the head's inputs and the outputs."""
        fed: dict[Input, torch.Tensor] = {
            name: t.flatten(1) if t.ndim > 1 else t[:, None]
            for name, t in self.arguments.dense.items()
        }
        leaves = {
            name: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf
            for name, leaf in self.arguments.leaves.items()
        }
        names = {id(leaf): name for name, leaf in leaves.items()}

        def recorder(collection: modules.Collection) -> Call:
            def record(*args: Any, **kwargs: Any) -> Any:
                ids = [*args, *kwargs.values()][0]
                result = eval_copy(collection.module)(*args, **kwargs)
                if isinstance(result, torch.Tensor):
                    lookup = feature_lookup(collection, names.get(id(ids), ""))
                    steps = math.prod(ids.shape[1:]) if lookup.pooling == "NONE" else 0
                    embedding = self.input_for(collection, lookup, steps)
                    shape = (len(result), -1, embedding.dim) if embedding.sequence else result.shape
                    fed[embedding] = result.reshape(shape).clone()
                    return result
                by_key = result[0] if isinstance(result, tuple) else result
                for lookup in collection.lookups:
                    embedding, value = self.input_for(collection, lookup), by_key[lookup.key]
                    fed[embedding] = (value.values() if embedding.sequence else value).clone()
                    if embedding.sequence:
                        fed[Lengths(embedding)] = value.lengths().long()
                return result

            return record

        functions = {id(c.module): recorder(c) for c in self.found.collections}
        whole = replaced(self.original, functions)
        outputs = name_outputs(self.arguments.call(whole, lambda name, _: leaves[name]))
        if self.takes_mapping:
            fed[MAPPING] = self.arguments.leaves[MAPPING]
        return fed, outputs
