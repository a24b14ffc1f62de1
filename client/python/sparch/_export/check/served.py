"""Answers requests from a new folder's config, tensors and graphs, as a server will."""

import copy
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from sparch._export import formats, golden, refusals
from sparch._export.config import uses_by_key
from sparch._export.folder import TABLES_FILE, FolderExport
from sparch._export.head import graph, portable
from sparch._export.head.graph import MAPPING
from sparch._export.head.head import HEAD_FILE, ID_GRAPH_FILE, ITEM_GRAPH_FILE, HeadExport
from sparch._export.sources import Safetensors
from sparch._export.tables import TableExport

Tensors = dict[str, torch.Tensor]


class Rows:
    """Reads rows from the folder, or with `as_trained` from the source that it was made from."""

    def __init__(self, export: FolderExport, folder: Path, as_trained: bool = False) -> None:
        self.export, self.as_trained = export, as_trained
        self.tables = {table.name: table for table in export.tables}
        self.file = Safetensors.open(folder / TABLES_FILE)
        self.tensors: Tensors = {}

    def packed(self, table: TableExport, rows: Any) -> tuple[torch.Tensor, str]:
        if table.name not in self.tensors:
            self.tensors[table.name] = (
                torch.cat([*table.source_chunks()])
                if self.as_trained
                else self.file.get_tensor(table.config.tensor).view(torch.uint8)
            )
        format_ = table.source_format if self.as_trained else table.format
        return self.tensors[table.name][rows][:, : formats.row_bytes(format_, table.dim)], format_

    def values(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        table = self.tables[name]
        return formats.decode(*self.packed(table, rows), table.dim)[0]

    def answer(self, index: int, lookup: Any, request: golden.Request) -> golden.Expected:
        """`lookup` is that of the config's use `index`, or a copy with other options."""
        table, space = self.tables[lookup.table], self.export.spaces[lookup.table]
        bags = golden.resolve(lookup, request, space, self.export.positions.get(index))
        rows = sorted(set(bags.rows) - {golden.SKIPPED})
        return golden.answer(lookup, bags, rows, *self.packed(table, rows), table.dim)


class Served:
    def __init__(self, head: HeadExport, rows: Rows) -> None:
        self.head, self.rows, self.export = head, rows, rows.export
        self.config, self.uses = self.export.config, self.export.uses
        self.keys = uses_by_key(self.config, self.uses)
        self.sessions = {}
        for file, model in head.graphs.items():
            try:
                self.sessions[file] = graph.load(model)
            except Exception as error:
                raise self.refusal("ONNX Runtime cannot load the model's graph", error) from error
        # These run after the lookups, in this order.
        self.dense_graphs = [file for file in (ITEM_GRAPH_FILE, HEAD_FILE) if file in head.graphs]
        # The user's options for bags differ from the model on purpose, so a check omits them.
        own = {x.key: x for c in head.found.collections for x in c.lookups}
        self.plain_lookups = [copy.deepcopy(use.lookup) for use in self.uses]
        for use, lookup in zip(self.uses, self.plain_lookups, strict=True):
            original = own[re.sub("@head'*$", "", use.key)]
            lookup.ClearField("default_id")
            if original.padding_id is None:
                lookup.ClearField("padding_id")
            if not lookup.padded:
                lookup.max_length = 0

    def refusal(self, what: str, error: Exception) -> Exception:
        lines = self.head.trace.lines
        named = [name for name in re.findall(r"\w+", str(error)) if name in lines]
        return refusals.refusal(what, error, lines[named[0]] if named else "", refusals.REWRITE)

    def run_graph(self, file: str, inputs: Mapping[str, torch.Tensor]) -> Tensors:
        session = self.sessions[file]
        feeds = {port.name: inputs[port.name].numpy() for port in session.get_inputs()}
        try:
            results = session.run(None, feeds)
        except Exception as error:
            raise self.refusal("the model's graph fails in ONNX Runtime", error) from error
        ports = session.get_outputs()
        return {p.name: torch.from_numpy(result) for p, result in zip(ports, results, strict=True)}

    def derive(self, request: golden.Request, matrices: Tensors) -> golden.Request:
        """Returns the request with the derived features too."""
        whole = golden.Request(request.candidates, {**request.bags}, {**request.weights})
        computed = self.run_graph(ID_GRAPH_FILE, matrices) if ID_GRAPH_FILE in self.sessions else {}

        def read(source: Any) -> torch.Tensor:
            if source.graph_output:
                return computed[source.graph_output]
            name = source.feature if source.feature in request.dense else f"{source.feature}.ids"
            return matrices[name][:, list(source.columns)]

        for feature in self.config.features:
            if feature.HasField("ids"):
                offsets = torch.tensor(list(feature.ids.offsets) or [0])
                whole.bags[feature.name] = (read(feature.ids).long() + offsets).tolist()
            if feature.HasField("weights"):
                whole.weights[feature.name] = read(feature.weights).float().tolist()
        return whole

    def run(
        self, request: golden.Request, with_options: bool = False
    ) -> tuple[dict[int, golden.Expected], Tensors]:
        """Returns each lookup's answer, and the head's outputs. Bags must have their lengths."""
        counts = torch.tensor(request.candidates)
        mapping = torch.arange(len(counts)).repeat_interleave(counts)
        fixed = [f for f in self.config.features if f.length and not f.HasField("ids")]
        inputs = {MAPPING: mapping, **request.dense}
        for feature in fixed:
            ids = torch.tensor(request.bags[feature.name], dtype=torch.int64)
            inputs[f"{feature.name}.ids"] = ids.reshape(-1, feature.length)
        request = self.derive(request, inputs)
        lookups = [use.lookup for use in self.uses] if with_options else self.plain_lookups
        answers = {
            index: self.rows.answer(index, lookup, request)
            for index, lookup in enumerate(lookups)
            if lookup.feature in request.bags
        }

        repeats = MAPPING not in graph.input_names(self.head.graphs[HEAD_FILE].graph)
        users = [d.name for d in self.config.dense_features if d.request_only]
        for name in (*users, *(f"{feature.name}.ids" for feature in fixed if feature.request_only)):
            inputs[name] = inputs[name][mapping] if repeats else inputs[name]
        outputs: Tensors = {}
        for file in self.dense_graphs:
            inputs |= outputs
            for name in set(graph.input_names(self.head.graphs[file].graph)) - inputs.keys():
                inputs[name] = self.embedding_input(name, answers, mapping, repeats)
            outputs = self.run_graph(file, inputs)
        return answers, outputs

    def embedding_input(
        self,
        name: str,
        answers: Mapping[int, golden.Expected],
        mapping: torch.Tensor,
        repeats: bool,
    ) -> torch.Tensor:
        """Returns a group, a key or a sequence's lengths. `repeats` is for request-only ones."""
        groups = {group.name: group.keys for group in self.config.groups}
        keys = groups.get(name, [name if name in self.keys else name.removesuffix(".lengths")])
        indices = [index for key in keys for index in self.keys[key]]
        use, first = self.uses[indices[0]], answers[indices[0]]
        if name not in groups and name not in self.keys:
            return torch.tensor(first.lengths)
        if use.padded_length:
            offsets = portable.offsets_of(torch.tensor(first.lengths))
            return portable.pad(first.values, offsets, use.padded_length)
        sides = [self.uses[index].request_only and not use.sequence for index in indices]
        repeated = [side and (repeats or not all(sides)) for side in sides]
        parts = zip((answers[index].values for index in indices), repeated, strict=True)
        return torch.cat([values[mapping] if again else values for values, again in parts], 1)

    def run_trial(self) -> None:
        """A server tries each graph on floats from 0 to 1, and on integers that are all 1."""
        for file, counts in itertools.product(self.dense_graphs, ([3, 4], [2, 1, 2])):
            mapping = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
            inputs = {MAPPING: mapping}
            for port in self.sessions[file].get_inputs():
                rows = len(counts) if port.name in self.head.per_request else len(mapping)
                shape = rows, *port.shape[1:]
                ones = torch.ones(shape, dtype=torch.int64)
                inputs.setdefault(port.name, ones if "int" in port.type else ones / 2)
            self.run_graph(file, inputs)
