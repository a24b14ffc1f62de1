"""Names the features and the keys of the lookups that were cut out of a graph."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from onnx import TensorProto
from torch import nn

from sparch._export import modules
from sparch._export.head.cut import Cut, CutLookup, Origin
from sparch._export.head.eager import Subject
from sparch._export.head.model import LookupInput, Site
from sparch._export.head.selection import Columns

COLLECTION = "embeddings of the inputs"


def module_lookup(
    found: modules.Inventory, key: str, leaf: str
) -> tuple[modules.Collection, modules.Lookup] | None:
    """Returns the lookup that a table's module has for an input, under the module's own name."""
    for collection in found.collections:
        own = [x for x in collection.lookups if collection.plain and x.table.key == key]
        if len(named := [x for x in own if x.feature == leaf] or own) == 1:
            return collection, named[0]
    return None


def unique(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "'"
    return name


def describe_columns(run: Columns) -> str:
    first, count = run.columns[0], len(run.columns)
    span = (
        f"{first}:{first + count}" if run.columns == tuple(range(first, first + count)) else "..."
    )
    return f"{run.field}[{first if count == 1 else span}]{'+offsets' * any(run.offsets)}"


@dataclass
class Sent:
    """A feature that callers send. It names the example's rows that have its ids and weights."""

    ids: str
    weights: str | None = None
    length: int = 0  # If not 0, the model takes exactly this many ids.
    repeated: bool = False  # Its input is request-only, but it is sent for each candidate.


@dataclass
class Features:
    collections: list[modules.Collection] = field(default_factory=list)
    # The head's inputs, by their names in the traced graph.
    inputs: dict[str, LookupInput] = field(default_factory=dict)
    sent: dict[str, Sent] = field(default_factory=dict)
    request_only: set[str] = field(default_factory=set)
    # The fields of each FeatureConfig, by its name.
    configs: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Each has its name, its value in the traced graph, and whether it is request-only.
    graph_outputs: list[tuple[str, str, bool]] = field(default_factory=list)
    by_modules: bool = False  # Whether they have the names of their modules.
    dense: dict[str, bool] = field(default_factory=dict)  # Each says whether the model uses it.

    def add_input(self, name: str, path: str, lookup: modules.Lookup, cut: CutLookup) -> None:
        sequence = cut.pooling == "NONE"
        steps = cut.length if sequence else 0
        self.inputs[name] = LookupInput(
            path, lookup.key, cut.dim, cut.request_only, sequence, steps
        )
        if cut.request_only:
            self.request_only.add(lookup.feature)


def whole_field(cut: Cut, origin: Origin | None) -> str | None:
    """Returns the name of the input, if `origin` is all of it as it is."""
    if not isinstance(origin, Columns):
        return None
    own = cut.example.fields.get(origin.field)
    return origin.field if own is None or origin == Columns.all_of(own.name, own.width) else None


def is_integer(cut: Cut, name: str) -> bool:
    return name not in cut.example.fields or cut.editor.ports[name][0] == TensorProto.INT64


def named_after_modules(subject: Subject, cut: Cut, in_head: Collection[str]) -> Features | None:
    """If all ids go straight to modules, features have the names that they have without a head.

    Their inputs' names are aliases. Other models have never had the modules' names, and get None.
    """
    fields = cut.example.fields
    if any(name in fields and is_integer(cut, name) for name in in_head):
        return None
    plain = [collection for collection in subject.found.collections if collection.plain]
    looked_up = {lookup.key for lookup in cut.lookups}
    features = Features(
        [c for c in plain if c.lookups[0].table.key not in cut.kept.keys() - looked_up]
    )
    for lookup, name in cut.lookups.items():
        leaf, weights = whole_field(cut, lookup.ids), whole_field(cut, lookup.weights)
        match = module_lookup(subject.found, lookup.key, leaf) if leaf else None
        if not (leaf and match and leaf in cut.example.leaves and is_integer(cut, leaf)):
            return None
        collection, own = match
        sent = Sent(leaf, weights, lookup.length if lookup.pooling == "NONE" else 0)
        if (
            (own.pooling, own.padding_id) != (lookup.pooling, lookup.padding_id)
            or not own.weighted == (weights is not None) == (lookup.weights is not None)
            or weights in in_head
            or features.sent.setdefault(own.feature, sent).ids != leaf
        ):
            return None
        features.add_input(name, collection.path, own, lookup)
    features.by_modules = True
    taken = {lookup.feature for c in subject.found.collections for lookup in c.lookups}
    for name, sent in features.sent.items():
        other = features.sent.get(sent.ids, sent)
        if sent.ids not in taken or (other is not sent and other.ids == sent.ids):
            features.configs[name] = {"alias": sent.ids}
    return features


class InputNamer:
    """Gives features the names of the model's inputs, and derives the ones that it computes."""

    def __init__(self, subject: Subject, cut: Cut) -> None:
        self.subject, self.cut, self.example = subject, cut, cut.example
        self.features = Features()
        self.derived: dict[tuple[Origin, Origin | None, bool], str] = {}
        self.tables = {x.table.key: x.table for c in subject.found.collections for x in c.lookups}
        self.taken = {*self.example.rows, *cut.trace.outputs}
        self.taken |= {x.key for c in subject.found.collections if not c.plain for x in c.lookups}

    def name_all(self) -> Features:
        lookups = []
        for lookup, name in self.cut.lookups.items():
            table = self.table(lookup.key)
            feature = self.feature(lookup, table.name)
            self.taken.add(key := unique(f"{feature}@{table.name}", self.taken))
            own = modules.Lookup(feature, key, table, lookup.pooling, lookup.weights is not None)
            own.padding_id, own.padded = lookup.padding_id, lookup.pooling == "NONE"
            own.max_length = lookup.length if own.padded or lookup.masked else 0
            lookups.append(own)
            self.features.add_input(name, COLLECTION, own, lookup)
        if lookups:
            self.features.collections = [modules.Collection(COLLECTION, nn.Module(), lookups, True)]
        return self.features

    def table(self, key: str) -> modules.Table:
        if key not in self.tables:
            own = self.subject.weights.own[key]
            name = key.removesuffix(".weight")
            self.tables[key] = modules.Table(name, key, (id(own), 0), own.shape[0], own.shape[1])
        return self.tables[key]

    def feature(self, lookup: CutLookup, table: str) -> str:
        leaf = whole_field(self.cut, lookup.ids)
        if leaf and is_integer(self.cut, leaf) and (lookup.weights is None or lookup.length == 0):
            sent = self.features.sent.setdefault(leaf, Sent(leaf))
            sent.length = lookup.length if lookup.pooling == "NONE" else sent.length
            sent.weights = sent.weights or whole_field(self.cut, lookup.weights)
            return leaf
        origins = lookup.ids, lookup.weights, lookup.request_only
        if origins not in self.derived:
            ids = lookup.ids
            name = describe_columns(ids) if isinstance(ids, Columns) else f"ids for {table}"
            self.taken.add(name := self.derived.setdefault(origins, unique(name, self.taken)))
            config: dict[str, Any] = {"length": lookup.length}
            self.features.configs[name] = config
            for part, origin in ("ids", ids), ("weights", lookup.weights):
                if origin is not None:
                    config[part] = self.source(origin, f"{name}/{part}", lookup.request_only)
        return self.derived[origins]

    def source(self, origin: Origin, output: str, request_only: bool) -> dict[str, Any]:
        if isinstance(origin, str):
            self.features.graph_outputs.append((output, origin, request_only))
            return {"graph_output": output}
        offsets = origin.offsets if any(origin.offsets) else []
        return {"feature": origin.field, "columns": origin.columns, "offsets": offsets}


def fill_ids(cut: Cut, padding: Mapping[str, int]) -> dict[str, int]:
    """Returns, for each field, the id with which the model's inputs are most likely padded."""
    sites = {x.key: x.padding_id for x in cut.trace.inputs.values() if isinstance(x, Site)}
    found = {
        lookup.ids.field: id_ - lookup.ids.offsets[0]
        for lookup in cut.lookups
        if isinstance(lookup.ids, Columns) and lookup.length
        for id_ in (sites[lookup.key], lookup.padding_id)
        if id_ is not None
    }
    return cut.compared | found | dict(padding)


def name_features(
    subject: Subject, cut: Cut, in_head: Collection[str], padding: Mapping[str, int]
) -> Features:
    """`in_head` has the inputs of the head's graph."""
    features = named_after_modules(subject, cut, in_head) or InputNamer(subject, cut).name_all()
    sources = [
        c[part] for c in features.configs.values() for part in ("ids", "weights") if part in c
    ]
    needed = {*in_head, *(source.get("feature") for source in sources)}
    needed.update(cut.editor.inputs_behind(*(value for _, value, _ in features.graph_outputs)))
    weights, fills = {sent.weights for sent in features.sent.values()}, fill_ids(cut, padding)
    for name, own in cut.example.fields.items():
        if not is_integer(cut, name):
            features.dense |= {name: name in needed} if name not in weights else {}
        elif name in needed:
            features.sent[name] = Sent(name, None, own.width)
            features.configs[name] = {"length": own.width, "fill_id": fills.get(name, 0)}
            features.request_only |= cut.example.request_only & {name}
    return features
