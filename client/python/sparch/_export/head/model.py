"""The model as it is traced. Tables are inputs, as are the results of TorchRec's collections."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from sparch._export import modules, refusals
from sparch._export.head import portable
from sparch._export.head.arguments import OpaqueIds
from sparch._export.head.calls import EmbeddingCall, EmbeddingCalls
from sparch._export.head.copies import Function, replaced
from sparch._export.head.eager import Outputs, Subject, as_returned, name_outputs
from sparch._export.head.example import Example
from sparch._export.head.graph import MAPPING
from sparch._features import is_torchrec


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


@dataclass(frozen=True)
class Site:
    """One call of an embedding function. Its input is a tiny table, which marks it in the graph."""

    number: int
    key: str
    dim: int
    pooling: str
    padding_id: int | None
    # If set, this input has flat ids, and the site's input is its pooled result instead.
    flat_bags: str | None
    line: str = field(compare=False)


# A string is a field, or MAPPING.
Input = LookupInput | Lengths | Site | str
Feed = Callable[[Input], torch.Tensor]


class HeadModel:
    def __init__(self, subject: Subject, example: Example, request_only: Collection[str]) -> None:
        """`request_only` has the features of TorchRec's collections that are."""
        self.subject, self.example, self.request_only = subject, example, request_only
        self.collections = [c for c in subject.found.collections if not c.plain]
        functions = {id(c.module): self.lookups_of(c) for c in self.collections}
        for module in subject.model.modules():
            if type(module).__name__ == "KTRegroupAsDict":
                functions[id(module)] = self.regroup_of(module)
        self.module = replaced(subject.model, functions, subject.weights.tensors)
        # The remaining attributes belong to the current run.
        self.feed: Feed
        self.unexpanded = True
        self.given: dict[str, str] = {}

    def run(self, feed: Feed, unexpanded: bool) -> Outputs:
        """With `unexpanded`, the request-only results of collections have one row per request."""
        # The inputs are copied, because the model may change them in place.
        self.feed = lambda input_: feed(input_).clone()
        self.unexpanded, self.given = unexpanded, {}
        calls = EmbeddingCalls(self.module, self.subject.table_keys, lambda c: self.embed(c, feed))
        try:
            with portable.portable_operators(), calls:
                return name_outputs(self.subject.arguments.call(self.module, self.argument))
        finally:
            del self.feed

    def request_of(self, request_only: bool) -> torch.Tensor | None:
        """Returns the request of each candidate, or None if the rows need not be repeated."""
        repeated = request_only and self.unexpanded and not self.example.takes_mapping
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
        if is_torchrec(example):
            return OpaqueIds(name, is_input=True, keys=example.keys, feature=self.feature)
        if name in self.example.opaque:
            return OpaqueIds(name)
        return self.example.assemble(name, [*map(self.feed, self.example.names_in(name))])

    def feature(self, name: str) -> OpaqueIds:
        for collection in self.collections:
            for lookup in collection.lookups:
                if lookup.feature == name and lookup.pooling == "NONE":
                    embedding = self.input_for(collection, lookup)
                    lengths = self.rows(Lengths(embedding), embedding.request_only)
                    offsets = portable.offsets_of(lengths)
                    return OpaqueIds(
                        f"the ids of {name!r}", lengths=lengths.clone, offsets=offsets.clone
                    )
        return OpaqueIds(f"feature {name!r}")

    def input_for(self, collection: modules.Collection, lookup: modules.Lookup) -> LookupInput:
        request_only, sequence = lookup.feature in self.request_only, lookup.pooling == "NONE"
        return LookupInput(collection.path, lookup.key, lookup.table.dim, request_only, sequence)

    @staticmethod
    def embed(call: EmbeddingCall, feed: Feed) -> torch.Tensor:
        """A bag is traced as a plain sum. The lookup that replaces it has its other options."""
        (rows, dim), padding = call.arguments["weight"].shape, call.arguments["padding_idx"]
        padding_id = None if padding is None else padding % int(rows)
        flat = call.ids.name if isinstance(call.ids, OpaqueIds) else None
        line = refusals.current_line()
        given = feed(Site(call.number, call.key, int(dim), call.pooling, padding_id, flat, line))
        if flat is not None:
            return given.clone()
        ids = call.ids if torch.compiler.is_compiling() else torch.zeros_like(call.ids)
        found = nn.functional.embedding(ids, given)
        if (weights := call.arguments.get("per_sample_weights")) is not None:
            found = found * weights.float()[..., None]
        return found if call.pooling == "NONE" else found.sum(1)

    def lookups_of(self, collection: modules.Collection) -> Function:
        def forward(features: Any) -> Any:
            if not isinstance(features, OpaqueIds) or "is_input" not in vars(features):
                raise collection.error(
                    "its features are not one of the model's inputs; "
                    "pass it a KeyedJaggedTensor as that comes"
                )
            if self.given.setdefault(collection.path, features.name) != features.name:
                raise collection.error("it gets two inputs that have the same features")
            inputs = [self.input_for(collection, lookup) for lookup in collection.lookups]
            if inputs[0].sequence:
                return as_returned(collection, {x.key: self.sequences(x) for x in inputs})
            if self.example.takes_mapping and len({x.request_only for x in inputs}) > 1:
                why = f"with {MAPPING}, it cannot mix request-only and other features"
                raise collection.error(why)
            parts = {x.key: self.rows(x, x.request_only) for x in inputs}
            return as_returned(collection, portable.keyed_tensor(parts))

        return forward

    @staticmethod
    def regroup_of(module: Any) -> Function:
        def regroup(keyed_tensors: Any) -> dict[str, torch.Tensor]:
            groups = portable.regroup(keyed_tensors, module._groups)
            return dict(zip(module._keys, groups, strict=True))

        return regroup
