"""Exports a whole model: its graphs, and what those need in the config."""

import copy
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
import xxhash
from onnx import TensorProto
from torch import nn

from sparch._export import config as configs
from sparch._export import modules
from sparch._export.head import accuracy, graph, independence, layout
from sparch._export.head.arguments import Arguments
from sparch._export.head.copies import Weights
from sparch._export.head.cut import Cut
from sparch._export.head.eager import Subject, first_look
from sparch._export.head.example import Example
from sparch._export.head.factoring import cost
from sparch._export.head.factoring.factor import factored
from sparch._export.head.features import Sent, module_lookup, name_features, unique
from sparch._export.head.graph import MAPPING, MAX_GRAPH_BYTES
from sparch._export.head.inputs import HeadInputs, item_features
from sparch._export.head.model import HeadModel, Lengths, LookupInput
from sparch._export.head.trace import Tracer
from sparch._export.sources import Source
from sparch.errors import ExportError

HEAD_FILE, ID_GRAPH_FILE, ITEM_GRAPH_FILE = "head.onnx", "ids.onnx", "items.onnx"
NO_LOOKUPS = (
    "the model's outputs depend on no embedding table. Look ids up with an embedding module or "
    "F.embedding, not with table[ids], and leave at least one table out of exclude="
)


class HeadExport:
    def __init__(
        self,
        model: nn.Module,
        found: modules.Inventory,
        example_inputs: Any,
        checkpoint: tuple[Source, str] | None,
        *,
        request_only: Collection[str],
        exclude: Collection[str],
        columns: Mapping[str, Any],
        padding_id: Any,
    ) -> None:
        """Traces and cuts the model. `checkpoint` may have its weights, under a prefix."""
        arguments, weights = Arguments(model, example_inputs), Weights(model, found, checkpoint)
        self.subject = Subject(model, found, arguments, weights, exclude)
        look = first_look(self.subject)
        # These are the tables that the head reads other than by id, as a tied output layer does.
        self.copied = {x.table.key for c in found.collections for x in c.lookups} & look.used
        for key in self.copied:
            weights.load(key)
        self.example = Example(arguments, look, columns)
        fed: dict[str, set[str]] = {}
        for key, leaf in look.direct:
            if match := module_lookup(found, key, leaf):
                fed.setdefault(match[1].feature, set()).add(leaf)
        # The input that each module's own feature stands for, if there is just one.
        self.leaf_of = {name: min(leaves) for name, leaves in fed.items() if len(leaves) == 1}
        self.choose_request_only(request_only)

        self.trace = Tracer(HeadModel(self.subject, self.example, request_only)).trace()
        self.cut = Cut(self.trace, self.example, lambda key: len(weights.own[key]), weights.load)
        self.copied |= self.cut.kept.keys()
        in_head = self.cut.editor.inputs_behind(*self.trace.outputs.values())
        given: Mapping[str, int | None] = (
            padding_id
            if isinstance(padding_id, Mapping)
            else dict.fromkeys(self.example.fields, padding_id)
        )
        padding = {self.leaf_of.get(n, n): id_ for n, id_ in given.items() if id_ is not None}
        self.features = name_features(self.subject, self.cut, in_head, padding)
        self.dense = self.features.dense
        self.keep_per_candidate(request_only)
        plain = self.features.collections
        by_path = {collection.path: collection for collection in plain}
        kept = [by_path.pop(c.path, None) if c.plain else c for c in found.collections]
        self.found = replace(found, collections=[*filter(None, kept), *by_path.values()])
        features = {x.feature for c in self.found.collections for x in c.lookups}
        if not self.cut.lookups and not any(
            isinstance(x, LookupInput) for x in self.trace.inputs.values()
        ):
            raise ExportError(NO_LOOKUPS)
        unused = features.intersection(request_only) - self.features.sent.keys()
        self.request_only = (self.features.request_only & features) | unused
        for collection in found.collections:
            if not collection.plain:
                rows = self.example.rows
                self.features.sent |= {
                    x.feature: Sent(x.feature, x.feature)
                    for x in collection.lookups
                    if x.feature in rows
                }
        self.graphs: dict[str, Any] = {}
        self.per_request: set[str] = set()  # These inputs of the head have a row per request.
        self.independent_rows = False
        self.multiply_adds = 0, 0  # For each candidate, before and after factoring.
        self.multiply_adds_by_id = 0  # When the item graph's outputs come from the item cache.

    def choose_request_only(self, names: Collection[str]) -> None:
        features = [x.feature for c in self.subject.found.collections for x in c.lookups]
        for name in names:
            own = self.example.names_in(self.leaf_of.get(name, name))
            if not own and name not in features:
                known = list(dict.fromkeys([*self.example.rows, *features]))
                raise ExportError(f"request_only: {[name]} are not among {known}")
            self.example.request_only.update(own)

    def keep_per_candidate(self, request_only: Collection[str]) -> None:
        """A module's name makes only its own feature request-only, not all of its input."""
        features = self.features
        for name, sent in features.sent.items():
            named = name in request_only or sent.ids in request_only or self.example.takes_mapping
            if features.by_modules and name in features.request_only and not named:
                sent.repeated = True
                features.request_only.remove(name)
                for port, lookup in features.inputs.items():
                    if lookup.key == name:
                        features.inputs[port] = replace(lookup, request_only=False)
        split = {sent.ids for sent in features.sent.values() if sent.repeated}
        features.configs = {
            n: c for n, c in features.configs.items() if c.get("alias") not in split
        }

    def by_feature(self, option: Any) -> Any:
        """Turns a dict by the names of inputs or of features into one by features."""
        if not isinstance(option, Mapping):
            return option
        features = {x.feature for c in self.found.collections for x in c.lookups}
        found: dict[str, Any] = {}
        for name, value in option.items():
            leaf = self.leaf_of.get(name, name)
            own = [
                f for f, sent in self.features.sent.items() if sent.ids == leaf and f in features
            ]
            found |= dict.fromkeys(
                [name] if name in features or leaf not in self.example.rows else own, value
            )
        return found

    def name_input(self, embedding: LookupInput, config: Any) -> str:
        """Returns the input's key. If that key means something else, it adds a new lookup."""
        uses = configs.uses_of(config)
        own = embedding.collection or "model"
        collections = (own, f"{own} (request)", f"{own} (candidate)")
        use = next(u for u in uses if u.key == embedding.key and u.collection in collections)
        taken = [*(u.key for u in uses), *(g.name for g in config.groups), *self.trace.outputs]
        # A tensor of ids keeps its positions, so its padding ids must not be dropped.
        drops = embedding.padded_length > 0 and use.lookup.HasField("padding_id")
        same = use.padded_length == embedding.padded_length and not drops
        if same and taken.count(embedding.key) == 1:
            return embedding.key
        name = unique(f"{embedding.key}@head", taken)
        collection = config.collections.add(name=name, request_only=embedding.request_only)
        lookup = collection.lookups.add()
        lookup.CopyFrom(use.lookup)
        lookup.key, lookup.padded = name, embedding.padded_length > 0
        lookup.max_length = embedding.padded_length or lookup.max_length
        if drops:
            lookup.ClearField("padding_id")
        return name

    def export(
        self,
        config: Any,
        defaults: Any,
        exact_lengths: bool | Collection[str],
        factor: bool,
        item_inputs: Collection[str] = (),
    ) -> None:
        """Adds the graphs and the features to `config`, which has the lookups of `self.found`.

        `item_inputs` are the names, as callers send them, that the catalog supplies. Any that are
        not inputs of the model are ignored.
        """
        traced = self.trace.inputs.items()
        lookups = {
            n: x.of if isinstance(x, Lengths) else x
            for n, x in traced
            if isinstance(x, LookupInput | Lengths)
        }
        lookups |= self.features.inputs
        keys = {x: self.name_input(x, config) for x in dict.fromkeys(lookups.values())}
        names = {
            name: keys[x] + ".lengths" * isinstance(self.trace.inputs.get(name), Lengths)
            for name, x in lookups.items()
        }
        ids = {name: f"{name}.ids" for name in self.example.fields if name not in self.dense}
        self.check_names(config)
        self.add_features(config, defaults, exact_lengths)

        if id_graph := self.cut.id_graph(self.features.graph_outputs):
            graph.rename(id_graph.graph, ids)
            independence.declare(id_graph)  # The cut refuses ids that depend on another row.
            self.graphs[ID_GRAPH_FILE] = id_graph
        items = item_features(config, item_inputs, id_graph)
        inputs = self.head_inputs(config, lookups, names | ids, items)
        self.make_head(config, inputs, names | ids, factor)
        entries = {
            HEAD_FILE: config.head,
            ID_GRAPH_FILE: config.id_graph,
            ITEM_GRAPH_FILE: config.item_graph,
        }
        for file, entry in entries.items():
            if file in self.graphs:
                if self.graphs[file].ByteSize() > MAX_GRAPH_BYTES:
                    raise ExportError(f"{file} would be over the limit of 2 GiB")
                entry.file = file
                entry.checksum = xxhash.xxh3_128_hexdigest(self.graphs[file].SerializeToString())
        if stale := [t.name for t in config.tables if t.mutable and t.source in self.copied]:
            why = f"the head has its own copy of the tables {stale}, which updates will not change"
            warnings.warn(why, stacklevel=3)

    def check_names(self, config: Any) -> None:
        uses = configs.uses_of(config)
        taken = {*(u.key for u in uses), *(group.name for group in config.groups)}
        features, outputs = {u.lookup.feature for u in uses}, self.trace.outputs.keys()
        if clashes := taken & outputs | {*taken, *features, *outputs} & {*self.dense}:
            raise ExportError(f"the names {sorted(clashes)} are taken; rename inputs or outputs")

    def add_features(self, config: Any, defaults: Any, exact: bool | Collection[str]) -> None:
        chosen = configs.per_name("dense_default", defaults, self.dense)
        for name in self.dense:
            values = torch.tensor(chosen.get(name, []), dtype=torch.float32).flatten().tolist()
            if len(values) not in (0, 1, dim := self.example.fields[name].width):
                raise ExportError(f"dense_default: {name!r} needs 1 or {dim} values")
            side = name in self.example.request_only
            config.dense_features.add(name=name, dim=dim, request_only=side, default_value=values)
        entries = self.features.configs
        fixed = {name: sent for name, sent in self.features.sent.items() if sent.length}
        known = [*fixed, *(sent.ids for sent in fixed.values())]
        wanted = configs.selection("exact_lengths", exact, known)
        for name, sent in fixed.items():
            if name in wanted or sent.ids in wanted:
                entries.setdefault(name, {}).update(length=sent.length, exact_length=True)
        for name, entry in entries.items():
            config.features.add(name=name, request_only=name in self.features.request_only, **entry)

    def head_inputs(
        self,
        config: Any,
        lookups: Mapping[str, LookupInput],
        names: Mapping[str, str],
        supplied: Collection[str],
    ) -> HeadInputs:
        """`lookups` and `names` are by the names of inputs in the traced graph.

        The `supplied` features depend on the item alone.
        """
        traced = self.cut.editor.rows
        rows = {names.get(name, name): kind for name, kind in traced.items()}
        rows |= {
            names[n]: layout.ids_of(names[n]) for n in lookups if traced[n] not in graph.COUNTS
        }
        fields = {name: names.get(name, name) for name in self.example.fields}
        users = {names[name] for name, x in lookups.items() if x.request_only}
        users |= {port for name, port in fields.items() if name in self.example.request_only}
        keys = {u.key for u in configs.uses_of(config) if u.lookup.feature in supplied}
        items = {*keys, *(f"{key}.lengths" for key in keys)} & {names[name] for name in lookups}
        items |= {port for name, port in fields.items() if name in supplied}
        pooled = {names[name] for name, x in lookups.items() if not x.sequence}
        sequences = {names[name] for name, x in lookups.items() if x.sequence}
        return HeadInputs(rows, users, items - users, pooled, sequences)

    def make_head(
        self, config: Any, inputs: HeadInputs, names: Mapping[str, str], factor: bool
    ) -> None:
        """`names` has the public name of each input in the traced graph."""
        public = {f"/head/{name}": name for name in self.trace.outputs}
        model = self.cut.editor.extract(
            dict(zip(public, self.trace.outputs.values(), strict=True)), TensorProto.FLOAT
        )
        graph.rename(model.graph, {**names, **public})
        if (inputs.pooled | inputs.sequences).isdisjoint(graph.input_names(model.graph)):
            raise ExportError(NO_LOOKUPS)
        unconnected = copy.deepcopy(model) if factor and (inputs.users or inputs.items) else None
        inputs.join_groups(model.graph)
        known = independence.analyse(model, inputs.connect(model.graph))
        self.record_independence(model, known)
        graphs = {HEAD_FILE: model}
        if self.independent_rows:
            plain = cost.of_graph(model.graph.node, graph.input_names(model.graph), known)
            before = after = self.multiply_adds_by_id = plain.multiply_adds
            cost.declare(model, before)
            taken = [*(u.key for u in configs.uses_of(config)), *(g.name for g in config.groups)]
            taken += [*self.dense, *self.trace.outputs]
            if unconnected and (found := factored(unconnected, inputs, plain, taken)):
                graphs, inputs = {HEAD_FILE: found.head}, found.inputs
                graphs |= {ITEM_GRAPH_FILE: found.item_graph} if found.item_graph else {}
                after, self.multiply_adds_by_id = found.multiply_adds, found.multiply_adds_by_id
            self.multiply_adds = before, after
        # The plain head's groups stay, so that an update may bring such a head.
        for keys, name in inputs.groups.items():
            config.groups.add(name=name, keys=keys)
        if MAPPING in graph.input_names(graphs[HEAD_FILE].graph):
            self.per_request = inputs.users
        for each in graphs.values():
            accuracy.rewrite_sigmoids(each.graph)
        self.graphs |= graphs

    def record_independence(self, model: Any, known: independence.Known) -> None:
        """Notes in the ONNX model that its rows are independent, or warns that it is unproved."""
        if obstacles := independence.obstacles(model, known):
            warnings.warn(
                "a server will not run the head in slices, because its rows may affect each other:"
                + "".join(f"\n  {output}: {why}" for output, why in obstacles.items()),
                stacklevel=5,
            )
        else:
            self.independent_rows = True
            independence.declare(model)
