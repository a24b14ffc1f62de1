"""A model without its embedding modules, which takes their results as inputs."""

import copy
import math
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sparch._export import modules
from sparch._export.cross_check import stand_in
from sparch._export.head import portable
from sparch._export.head.arguments import MAPPING, Arguments, Ids
from sparch.errors import ExportError


@dataclass(frozen=True)
class Port:
    """One lookup's result, as the head wants it."""

    collection: str
    key: str
    dim: int
    request_only: bool
    sequence: bool
    padded_length: int = 0


@dataclass(frozen=True)
class Lengths:
    of: Port


# A string is a dense feature, or MAPPING.
Input = Port | Lengths | str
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
    """A copy in eval mode that shares the weights. `functions` are by the id of their modules."""
    if id(model) in functions:
        return Replacement(model, functions[id(model)])
    clone = copy.copy(model)
    children = {
        name: None if child is None else replaced(child, functions)
        for name, child in model._modules.items()
    }
    own = {
        "_modules": children,
        "_parameters": dict(model._parameters),
        "_buffers": dict(model._buffers),
    }
    vars(clone).update(own, training=False)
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
    """That of a plain embedding which is given the input `name`."""
    named = [
        lookup for lookup in collection.lookups if lookup.feature == name
    ] or collection.lookups
    if len(named) > 1:
        raise modules.refuse(
            collection.path,
            collection.module,
            f"its input {name!r} is not named as one of its features",
        )
    return named[0]


class Cut:
    def __init__(
        self,
        model: nn.Module,
        found: modules.Found,
        arguments: Arguments,
        request_only: Collection[str],
    ) -> None:
        self.original, self.found, self.arguments = model, found, arguments
        self.request_only, self.torchrec = request_only, sys.modules.get("torchrec")
        # The model tells requests from candidates itself.
        self.explicit = MAPPING in arguments.leaves
        functions = {id(c.module): self.lookups_of(c) for c in found.collections}
        for module in model.modules():
            if type(module).__name__ == "KTRegroupAsDict":
                functions[id(module)] = self.regroup_of(module)
        self.model = replaced(model, functions)
        # Of the run that is going on.
        self.feed: Feed
        self.unexpanded = True
        self.given: dict[tuple[str, str], str] = {}
        self.handed: dict[str, torch.Tensor] = {}

    def run(self, feed: Feed, unexpanded: bool) -> dict[str, torch.Tensor]:
        """With `unexpanded`, `feed` has a row per request for what is request-only."""
        # Copies, because the model may change them in place.
        self.feed = lambda input_: feed(input_).clone()
        self.unexpanded, self.given = unexpanded, {}
        try:
            with portable.portable_operators(self.torchrec):
                return name_outputs(self.arguments.call(self.model, self.argument))
        finally:
            del self.feed
            self.handed.clear()

    def owners(self, request_only: bool) -> torch.Tensor | None:
        """The request of each row, if the model is to get this with its rows repeated."""
        return (
            self.feed(MAPPING) if request_only and self.unexpanded and not self.explicit else None
        )

    def rows(self, input_: Input, request_only: bool) -> torch.Tensor:
        owners = self.owners(request_only)
        return self.feed(input_) if owners is None else self.feed(input_).index_select(0, owners)

    def argument(self, name: str, example: Any) -> Any:
        if name == MAPPING:
            return self.feed(MAPPING)
        if name in self.arguments.dense:
            values = self.rows(name, name in self.request_only).to(example.dtype)
            self.handed[name] = (
                values if example.ndim == 2 else values.reshape(-1, *example.shape[1:])
            )
            return self.handed[name]
        if isinstance(example, torch.Tensor):
            return Ids(name, example=example)
        return Ids(name, example=example, keys=example.keys, feature=self.feature)

    def feature(self, name: str) -> Ids:
        for collection in self.found.collections:
            for lookup in collection.lookups:
                if lookup.feature == name and lookup.pooling == "NONE":
                    port = self.port(collection, lookup)
                    lengths = self.rows(Lengths(port), port.request_only)
                    return Ids(
                        f"the ids of {name!r}",
                        lengths=lengths.clone,
                        offsets=portable.offsets_of(lengths).clone,
                    )
        return Ids(f"feature {name!r}")

    def port(
        self, collection: modules.Collection, lookup: modules.Lookup, padded_length: int = 0
    ) -> Port:
        request_only, sequence = lookup.feature in self.request_only, lookup.pooling == "NONE"
        return Port(
            collection.path, lookup.key, lookup.table.dim, request_only, sequence, padded_length
        )

    def check_input(self, collection: modules.Collection, key: str, ids: Any) -> None:
        if not isinstance(ids, Ids) or "example" not in vars(ids):
            raise modules.refuse(
                collection.path,
                collection.module,
                "its ids are not one of the model's inputs; "
                "if it belongs to the head, name it in exclude=",
            )
        if self.given.setdefault((collection.path, key), ids.name) != ids.name:
            raise modules.refuse(
                collection.path, collection.module, f"two inputs would both be {key!r}"
            )

    def check_weights(
        self, collection: modules.Collection, lookup: modules.Lookup, weights: Any
    ) -> None:
        if (weights is not None) != lookup.weighted:
            why = f"weighted= must name {lookup.feature!r} exactly if it gets per_sample_weights"
            raise modules.refuse(collection.path, collection.module, why)
        if weights is None or isinstance(weights, Ids):
            return
        name = next((name for name, tensor in self.handed.items() if tensor is weights), None)
        if name is None:
            why = "its per_sample_weights are not one of the model's inputs"
            raise modules.refuse(collection.path, collection.module, why)
        # It is no dense feature after all. From the next run on, any other use of it fails.
        self.arguments.dense.pop(name, None)

    def lookups_of(self, collection: modules.Collection) -> Call:
        def plain(input: Any, offsets: Any = None, per_sample_weights: Any = None) -> torch.Tensor:
            lookup = feature_lookup(collection, getattr(input, "name", "") or "")
            self.check_input(collection, lookup.key, input)
            if offsets is not None:
                self.check_input(collection, f"the offsets of {lookup.key}", offsets)
            self.check_weights(collection, lookup, per_sample_weights)
            shape = input.example.shape[1:] if lookup.pooling == "NONE" else None
            port = self.port(collection, lookup, 0 if shape is None else math.prod(shape))
            values = self.rows(port, port.request_only)
            return values if shape is None else values.reshape(-1, *shape, port.dim)

        def torchrec(features: Any) -> Any:
            ports = [self.port(collection, lookup) for lookup in collection.lookups]
            self.check_input(collection, ports[0].key, features)
            result: Any
            if ports[0].sequence:
                result = {
                    p.key: portable.jagged_tensor(
                        self.torchrec,
                        self.feed(p),
                        self.feed(Lengths(p)),
                        self.owners(p.request_only),
                    )
                    for p in ports
                }
            else:
                if self.explicit and len({port.request_only for port in ports}) > 1:
                    raise modules.refuse(
                        collection.path,
                        collection.module,
                        f"with {MAPPING}, its features must all be on one side",
                    )
                result = portable.keyed_tensor(
                    self.torchrec, {p.key: self.rows(p, p.request_only) for p in ports}
                )
            return (
                (result, None) if "ManagedCollision" in type(collection.module).__name__ else result
            )

        return plain if isinstance(collection.module, nn.Embedding | nn.EmbeddingBag) else torchrec

    @staticmethod
    def regroup_of(module: Any) -> Call:
        def regroup(keyed_tensors: Any) -> dict[str, torch.Tensor]:
            return dict(
                zip(module._keys, portable.regroup(keyed_tensors, module._groups), strict=True)
            )

        return regroup

    def run_original(self) -> tuple[dict[Input, torch.Tensor], dict[str, torch.Tensor]]:
        """The whole model on the example: what the head would be fed, and the outputs."""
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
                result = stand_in(collection.module)(*args, **kwargs)
                if isinstance(result, torch.Tensor):
                    lookup = feature_lookup(collection, names.get(id(ids), ""))
                    port = self.port(
                        collection,
                        lookup,
                        math.prod(ids.shape[1:]) if lookup.pooling == "NONE" else 0,
                    )
                    fed[port] = (
                        result.reshape(len(result), -1, port.dim) if port.sequence else result
                    ).clone()
                    return result
                by_key = result[0] if isinstance(result, tuple) else result
                for lookup in collection.lookups:
                    port, value = self.port(collection, lookup), by_key[lookup.key]
                    fed[port] = (value.values() if port.sequence else value).clone()
                    if port.sequence:
                        fed[Lengths(port)] = value.lengths().long()
                return result

            return record

        functions = {id(c.module): recorder(c) for c in self.found.collections}
        whole = replaced(self.original, functions)
        outputs = name_outputs(self.arguments.call(whole, lambda name, _: leaves[name]))
        if self.explicit:
            fed[MAPPING] = self.arguments.leaves[MAPPING]
        return fed, outputs
