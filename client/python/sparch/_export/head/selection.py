"""Finds the values that are only a slice, a cast, a reshape or a constant offset of the inputs."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

from sparch._export.head.editor import Editor, one_row, rows_axis
from sparch._export.head.example import Field
from sparch._export.head.layout import Value

INTEGERS = (TensorProto.INT32, TensorProto.INT64)
FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)
RESHAPES = ("Identity", "Reshape", "Squeeze", "Unsqueeze")
MOVES = ("Concat", "Gather", "Slice", "Split", "Transpose")


class Cell(NamedTuple):
    field: str
    column: int
    offset: int = 0


@dataclass(frozen=True)
class Columns:
    """Some columns of one field, each with an offset."""

    field: str
    columns: tuple[int, ...]
    offsets: tuple[int, ...]

    @classmethod
    def all_of(cls, field: str, width: int) -> "Columns":
        return cls(field, tuple(range(width)), (0,) * width)


def array_of(cells: Any) -> NDArray[Any]:
    return np.fromiter(cells, object)


class Selections:
    def __init__(self, editor: Editor, fields: Mapping[str, Field]) -> None:
        self.editor, self.fields = editor, fields
        # For a single row, these say which element of the inputs each element of a value is.
        self.cells: dict[str, NDArray[Any]] = {
            name: array_of(Cell(name, column) for column in range(field.width))[None]
            for name, field in fields.items()
            if name in editor.ports
        }
        for node in editor.model.graph.node:
            values = [editor.known[name] for name in node.output if name]
            if None not in map(rows_axis, values) and not self.cells.keys().isdisjoint(node.input):
                for name, value, cells in zip(node.output, values, self.follow(node), strict=False):
                    assert isinstance(value, Value)
                    self.cells[name] = cells.reshape(one_row(value))

    def follow(self, node: Any) -> list[NDArray[Any]]:
        """Returns the cells of a node's outputs, or none if it does more than select."""
        known: Any = self.editor.known
        output, first = known[node.output[0]], self.cells.get(node.input[0])
        if node.op_type in ("Add", "Sub") and output.type in INTEGERS:
            return self.shift(node, one_row(output))
        if first is None:
            return []
        if node.op_type == "Cast":
            return [first] if self.survives(first, known[node.input[0]].type, output.type) else []
        if node.op_type == "Expand":
            return [np.broadcast_to(first, one_row(output))]
        if node.op_type in MOVES:
            return self.move(node)
        return [first] if node.op_type in RESHAPES else []

    def constant(self, name: str) -> NDArray[np.int64] | None:
        if (tensor := self.editor.constants.get(name)) and tensor.data_type in INTEGERS:
            return numpy_helper.to_array(tensor).astype(np.int64)
        value: Any = self.editor.known[name]
        if value.items is None or value.counts_rows:
            return None
        return np.array(value.items, np.int64).reshape(value.shape)

    def shift(self, node: Any, shape: list[int]) -> list[NDArray[Any]]:
        left, right = node.input
        if node.op_type == "Add" and left not in self.cells:
            left, right = right, left
        if left not in self.cells or (offsets := self.constant(right)) is None:
            return []
        sign = 1 if node.op_type == "Add" else -1
        pairs = zip(
            *(np.broadcast_to(x, shape).flat for x in (self.cells[left], offsets)), strict=True
        )
        return [array_of(c._replace(offset=c.offset + sign * int(more)) for c, more in pairs)]

    def survives(self, cells: NDArray[Any], old: int, new: int) -> bool:
        """Returns whether a cast gives what one cast of the inputs themselves would."""
        types = {self.fields[cell.field].dtype for cell in cells.flat}
        floating = {dtype.is_floating_point for dtype in types}
        shifted = any(cell.offset for cell in cells.flat)
        if new in INTEGERS:
            return old not in FLOATS or floating == {True}
        if new in FLOATS:
            return old in FLOATS or (floating == {False} and not shifted)
        return new == TensorProto.BOOL and types == {torch.bool} and not shifted

    def move(self, node: Any) -> list[NDArray[Any]]:
        """Runs the node on the numbers of the cells."""
        moved = [*node.input] if node.op_type == "Concat" else node.input[:1]
        feeds = {name: self.constant(name) for name in node.input[len(moved) :] if name}
        if not self.cells.keys() >= {*moved} or any(each is None for each in feeds.values()):
            return []
        pool: list[Cell] = []
        for name in dict.fromkeys(moved):
            feeds[name] = len(pool) + np.arange(self.cells[name].size).reshape(
                self.cells[name].shape
            )
            pool += self.cells[name].flat
        results: Any = ReferenceEvaluator(node, opsets={"": self.editor.opset}).run(None, feeds)
        return [array_of(pool)[numbers] for numbers in results]

    def columns_of(self, name: str) -> list[Columns] | None:
        """Returns the elements of each of a value's rows, in runs that come from one field."""
        if name not in self.cells:
            return None
        cells = np.moveaxis(self.cells[name], rows_axis(self.editor.known[name]) or 0, 0).flat
        runs = [(field, [*run]) for field, run in itertools.groupby(cells, lambda c: c.field)]
        return [
            Columns(field, tuple(c.column for c in run), tuple(c.offset for c in run))
            for field, run in runs
        ]

    def ends(self) -> list[str]:
        """Returns the selections that the rest of the model uses."""
        return [
            name
            for name, users in self.editor.users().items()
            if name in self.cells and any(u is None or u.output[0] not in self.cells for u in users)
        ]

    def separate_named_columns(self) -> None:
        """Makes each use of a matrix depend only on the named columns that it takes.

        Columns of floats that the model only ever truncates become integer inputs.
        """
        editor = self.editor
        named = {name for name, field in self.fields.items() if field.name != field.leaf}
        ends = {name: self.columns_of(name) or [] for name in self.ends()}
        values: dict[str, Any] = {name: editor.known[name] for name in ends}
        floats = {run.field for n in ends if values[n].type in FLOATS for run in ends[n]}
        for name in named.intersection(editor.ports) - floats:
            editor.ports[name] = TensorProto.INT64, editor.ports[name][1]
        for name, runs in ends.items():
            if name not in self.fields and any(run.field in named for run in runs):
                parts = [self.compute(run, values[name].type) for run in runs]
                joined = editor.add("Concat", *parts, axis=1)
                editor.replace(name, editor.shaped_as(joined, values[name]))

    def compute(self, run: Columns, type_: int) -> str:
        editor, name = self.editor, run.field
        if run.columns != tuple(range(self.fields[name].width)):
            name = editor.add("Gather", name, editor.constant(run.columns), axis=1)
        if any(run.offsets):
            integers = editor.add("Cast", name, to=TensorProto.INT64)
            name = editor.add("Add", integers, editor.constant(run.offsets))
        return editor.add("Cast", name, to=type_)
