"""Cuts a traced graph at its lookups. What computes their ids comes before, and the head after."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from onnx import TensorProto, helper

from sparch._export.head import graph
from sparch._export.head.editor import Editor, one_row, rows_axis
from sparch._export.head.example import Example
from sparch._export.head.graph import MAPPING
from sparch._export.head.layout import CANDIDATES, REQUESTS, Node
from sparch._export.head.model import Site
from sparch._export.head.pooling import PoolingFinder, Sum
from sparch._export.head.selection import INTEGERS, MOVES, RESHAPES, Columns, Selections
from sparch._export.head.trace import Trace
from sparch.errors import ExportError

# A string is a value that the id graph computes.
Origin = Columns | str


@dataclass(frozen=True)
class CutLookup:
    key: str  # The table's key in the model's state_dict.
    dim: int
    pooling: str
    ids: Origin
    length: int  # This is 0 for flat ids with offsets.
    request_only: bool
    weights: Origin | None = None
    padding_id: int | None = None
    # Whether the model masks and pools a sequence itself, and does not call an EmbeddingBag.
    masked: bool = False


def open_editor(trace: Trace) -> Editor:
    """The tiny tables become constants, so that the proof can follow a lookup."""
    for port in list(trace.model.graph.input):
        if isinstance(site := trace.inputs[port.name], Site) and site.flat_bags is None:
            trace.model.graph.input.remove(port)
            tiny = helper.make_tensor(
                port.name, TensorProto.FLOAT, (2, site.dim), [0] * 2 * site.dim
            )
            trace.model.graph.initializer.append(tiny)
    return Editor(trace.model, trace.rows)


class Cut:
    def __init__(
        self,
        trace: Trace,
        example: Example,
        rows_of: Callable[[str], int],
        load: Callable[[str], torch.Tensor],
    ) -> None:
        """The two functions take a table's key. `load` is called for those that stay in a graph."""
        self.trace, self.example, self.rows_of, self.load = trace, example, rows_of, load
        self.editor = editor = open_editor(trace)
        self.selections = Selections(editor, example.fields)
        self.finder = PoolingFinder(editor, self.selections)
        self.refuse_unsafe_division()
        # Each lookup has an input of the head.
        self.lookups: dict[CutLookup, str] = {}
        # These are the numbers of the calls whose rows come from the folder's tables.
        self.served: set[int] = set()
        self.kept: dict[str, str] = {}
        self.matrices: dict[tuple[str, bool], str] = {}
        self.compared = self.find_comparisons()
        self.selections.separate_named_columns()
        for name, site in trace.inputs.items():
            if not isinstance(site, Site):
                continue
            if site.flat_bags is not None:
                self.cut_flat_bags(name, site, site.flat_bags)
                continue
            self.served.add(site.number)
            for node in self.finder.users.get(name, []):
                self.cut(node, site)

    def refuse_unsafe_division(self) -> None:
        """A division by zero would end the server's process."""
        described = self.trace.model.graph
        types = {
            v.name: v.type.tensor_type.elem_type for v in (*described.value_info, *described.output)
        }
        for node in self.editor.behind(self.trace.outputs.values())[0]:
            if node.op_type not in ("Div", "Mod") or not self.editor.inputs_behind(node.input[1]):
                continue
            if types.get(node.output[0], TensorProto.INT64) in INTEGERS:
                raise ExportError(
                    f"{node.op_type} takes an integer divisor that a caller could make 0"
                    f"{self.trace.lines[node.name]}\nDivide floats instead."
                )

    def find_comparisons(self) -> dict[str, int]:
        """Returns, for each field of several ids, the least id that a mask could be leaving out."""
        below = {"Equal": 0, "Greater": 0, "LessOrEqual": 0, "GreaterOrEqual": 1, "Less": 1}
        found: dict[str, int] = {}
        for node in self.trace.model.graph.node:
            runs = self.selections.columns_of(node.input[0]) if node.op_type in below else None
            if runs and isinstance(bound := self.finder.scalar(node.input[1]), int):
                for run in (run for run in runs if len(run.columns) > 1):
                    id_ = bound - below[node.op_type] - run.offsets[0]
                    found[run.field] = min(id_, found.get(run.field, id_))
        return found

    def is_request_only(self, *values: str) -> bool:
        return set(self.editor.inputs_behind(*values)) <= self.example.request_only

    def input_for(self, lookup: CutLookup, rows: str) -> str:
        if lookup not in self.lookups:
            steps = [lookup.length] if lookup.pooling == "NONE" else []
            self.lookups[lookup] = self.editor.add_input([*steps, lookup.dim], rows)
        return self.lookups[lookup]

    def cut_flat_bags(self, name: str, site: Site, leaf: str) -> None:
        weights = self.example.flat_bags[leaf].weights
        lookup = CutLookup(
            site.key,
            site.dim,
            site.pooling,
            Columns.all_of(leaf, 0),
            0,
            leaf in self.example.request_only,
            Columns.all_of(weights, 0) if weights else None,
            site.padding_id,
        )
        self.served.add(site.number)
        self.editor.replace(name, self.input_for(lookup, self.editor.rows[name]))

    def gives_ids(self, name: str) -> bool:
        """Returns whether the model only ever truncates a value, as with a side table's rows."""
        return all(
            node is not None
            and (
                all(map(self.gives_ids, node.output))
                if node.op_type in (*RESHAPES, *MOVES, "Round")
                else node.op_type == "Cast" and node.attribute[0].i in INTEGERS
            )
            for node in self.finder.users.get(name, [])
        )

    def cut(self, node: Any, site: Site) -> None:
        (table, ids), (output,) = node.input, node.output
        inputs = self.editor.inputs_behind(ids)
        if site.pooling == "NONE" and (not inputs or self.gives_ids(output)):
            if site.key not in self.kept:
                self.kept[site.key] = self.editor.constant(self.load(site.key).float().numpy())
            self.editor.replace(table, self.kept[site.key])
            self.served.discard(site.number)
            return
        self.check_cuttable(site, ids, "ids")
        value: Any = self.editor.known[ids]
        length, rows = torch.Size(one_row(value)).numel(), value.rows.of
        lookup = CutLookup(site.key, site.dim, "NONE", "", length, self.is_request_only(ids))
        is_matrix = len(value.shape) == 2 and rows_axis(value) == 0 and value.rows.inner == 1
        found = self.finder.sum_of(output) if is_matrix else None
        if site.pooling != "NONE":
            if found is None:
                self.refuse(site, "it does not get one bag for each row")
            assert found is not None
            lookup = replace(lookup, pooling=site.pooling, padding_id=site.padding_id)
            self.pool(self.with_origins(lookup, site, ids, found), found.output)
        elif not (found and length > 1 and self.pool_masked(lookup, site, ids, found)):
            runs: Any = self.selections.columns_of(ids)
            parts = [self.part_of(lookup, run) for run in runs or []]
            parts = parts or [self.with_origins(lookup, site, ids, Sum(""))]
            names = [self.input_for(part, rows) for part in parts]
            joined = names[0] if len(names) == 1 else self.editor.add("Concat", *names, axis=1)
            self.editor.replace(output, self.editor.shaped_as(joined, self.editor.known[output]))

    def refuse(self, site: Site, why: str) -> None:
        path = site.key.removesuffix(".weight")
        raise ExportError(
            f"cannot look rows of {path} up before the head, because {why}{site.line}\n"
            + "To pick an id from each row, use gather. " * ("Range" in why or "Gather" in why)
            + f"If the table is small, keep it in the head with exclude=[{path!r}]."
        )

    def check_cuttable(self, site: Site, name: str, what: str) -> None:
        value, inputs = self.editor.known[name], self.editor.inputs_behind(name)
        if not inputs or not {*inputs} <= {*self.example.fields, MAPPING}:
            self.refuse(site, f"its {what} depend on {'another lookup' if inputs else 'no input'}")
        if isinstance(value, Node):
            self.refuse(site, f"{value.obstacle}, on the way to its {what}")
        if rows_axis(value) is None:
            self.refuse(site, f"its {what} are not in rows that follow the inputs' rows")

    def part_of(self, lookup: CutLookup, run: Columns) -> CutLookup:
        request_only = run.field in self.example.request_only
        return replace(lookup, ids=run, length=len(run.columns), request_only=request_only)

    def origin(self, name: str, type_: int, request_only: bool, inverted: bool = False) -> Origin:
        runs = self.selections.columns_of(name) or []
        sides = [run.field in self.example.request_only for run in runs]
        if sides == [request_only] and not inverted:
            return runs[0]
        if (name, inverted) not in self.matrices:
            matrix = self.editor.as_matrix(name)
            matrix = self.editor.add("Not", matrix) if inverted else matrix
            self.matrices[name, inverted] = self.editor.add("Cast", matrix, to=type_)
        return self.matrices[name, inverted]

    def with_origins(self, lookup: CutLookup, site: Site, ids: str, found: Sum) -> CutLookup:
        side, weights = lookup.request_only, None
        if found.factor is not None:
            self.check_cuttable(site, found.factor, "weights")
            side = self.is_request_only(ids, found.factor)
            weights = self.origin(found.factor, TensorProto.FLOAT, side, found.inverted)
        origin = self.origin(ids, TensorProto.INT64, side)
        return replace(lookup, ids=origin, weights=weights, request_only=side)

    def pool(self, lookup: CutLookup, output: str) -> None:
        value: Any = self.editor.known[output]
        name = self.input_for(lookup, value.rows.of)
        # An input that reaches a concatenation as it is can become part of a group.
        as_it_is = one_row(value) == [1, lookup.dim]
        self.editor.replace(output, name if as_it_is else self.editor.shaped_as(name, value))

    def pool_masked(self, lookup: CutLookup, site: Site, ids: str, found: Sum) -> bool:
        lookup, runs = replace(lookup, masked=True), self.selections.columns_of(ids) or []
        if len(runs) == 1 and (
            bag := self.finder.padded_bag(found, runs[0], self.rows_of(site.key))
        ):
            padded = replace(lookup, ids=runs[0], pooling=bag.pooling, padding_id=bag.padding_id)
            self.pool(padded, bag.output)
            return True
        # A user's sequence that each candidate weights differently is best looked up just once.
        if not self.finder.is_mask(found) or (
            lookup.request_only and not self.is_request_only(found.factor or ids)
        ):
            return False
        self.pool(self.with_origins(replace(lookup, pooling="SUM"), site, ids, found), found.output)
        return True

    def id_graph(self, outputs: Collection[tuple[str, str, bool]]) -> Any:
        """Takes the name, the value and the side of each output. Returns None if there are none."""
        parts = []
        for side in (True, False):
            own = {name: value for name, value, request_only in outputs if request_only == side}
            if not own:
                continue
            part = self.editor.extract(own)
            inputs = [name for name in graph.input_names(part.graph) if name in self.editor.rows]
            users = [name for name in inputs if name in self.example.request_only]
            sizes = dict.fromkeys(graph.COUNTS, inputs[0])
            if users and not side:
                graph.repeat_inputs(part.graph, [] if self.example.takes_mapping else users)
                sizes = {CANDIDATES: MAPPING, REQUESTS: users[0]}
            graph.take_counts_from(part.graph, sizes)
            public = {name: name for name in (*inputs, MAPPING, *own)}
            graph.rename(part.graph, public, "/request" if side else "")
            for node in part.graph.node:
                node.name = node.name and f"{node.name}{'/request' * side}"
            parts.append(part)
        for part in parts[1:]:
            for port in list(part.graph.input):
                if port.name in graph.input_names(parts[0].graph):
                    part.graph.input.remove(port)
            parts[0].graph.MergeFrom(part.graph)
        return parts[0] if parts else None
