"""An editor that knows the shape and the side of every value, including those that it adds."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from enum import IntFlag
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

from sparch._export.head import graph, independence, sizes
from sparch._export.head.editor import Editor, one_row
from sparch._export.head.graph import COUNTS, MAPPING
from sparch._export.head.inputs import HeadInputs
from sparch._export.head.layout import CANDIDATES, REQUESTS, Rows, Value

# Any operand of these may have an axis of size 1 where another has a longer one.
BROADCASTING = {"Add", "Div", "Max", "Mean", "Min", "Mul", "Pow", "Sub", "Sum", "Where"}
BROADCASTING |= {"And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Or", "Xor"}


class Side(IntFlag):
    """What a value depends on. An input that is sent with each candidate counts as MIXED."""

    CONSTANT = 0
    REQUEST = 1
    ITEM = 2
    MIXED = 3


def has_rows(value: Any, of: str = CANDIDATES) -> bool:
    return isinstance(value, Value) and value.rows is not None and value.rows.of == of


def axis_of_rows(value: Any) -> int:
    return int(value.shape.index(value.rows))


def volume_before_rows(value: Any, shape: Sequence[int]) -> int:
    """Returns how often the rows start again, if a value's shape for one row were `shape`."""
    return int(sizes.volume(shape[: axis_of_rows(value)]) * value.rows.outer)


class Builder(Editor):
    """It adds equal nodes and equal constants only once, so a shared layer is stored once."""

    known: dict[str, Any]

    def __init__(self, model: Any, inputs: HeadInputs) -> None:
        self.added_nodes: dict[tuple[Any, ...], list[str]] = {}
        self.added_constants: dict[tuple[Any, ...], str] = {}
        self.sides = dict.fromkeys(inputs.rows, Side.MIXED)
        self.sides |= dict.fromkeys(inputs.items, Side.ITEM)
        self.sides |= dict.fromkeys([*inputs.users, MAPPING, COUNTS[REQUESTS]], Side.REQUEST)
        super().__init__(model, inputs.rows | {MAPPING: CANDIDATES})
        self.outputs = [port.name for port in model.graph.output]
        self.ports.setdefault(MAPPING, (TensorProto.INT64, []))
        mapping = Value(TensorProto.INT64, (Rows(CANDIDATES),), request_numbers=True)
        self.known.setdefault(MAPPING, mapping)

    def side(self, *names: str) -> Side:
        sides = (self.sides.get(name, Side.CONSTANT) for name in names)
        return functools.reduce(operator.or_, sides, Side.CONSTANT)

    def nodes(self) -> Iterator[Any]:
        """Yields the nodes that the outputs need, each with the present names of its inputs."""
        for traced in self.behind(self.outputs)[0]:
            if traced.output[0] in self.replacements and len(traced.output) == 1:
                continue
            node = type(traced)()
            node.CopyFrom(traced)
            node.input[:] = [*map(self.resolve, traced.input)]
            self.producers |= dict.fromkeys(filter(None, node.output), node)
            self.sides |= dict.fromkeys(filter(None, node.output), self.side(*node.input))
            yield node

    def add_node(self, node: Any) -> list[str]:
        options = [each.SerializeToString() for each in node.attribute]
        key = node.op_type, tuple(node.input), tuple(map(bool, node.output)), *options
        if key not in self.added_nodes:
            self.added_nodes[key] = super().add_node(node)
            self.known |= independence.outputs_of(node, self.known, self.opset)
            self.sides |= dict.fromkeys(filter(None, node.output), self.side(*node.input))
        return self.added_nodes[key]

    def constant(self, values: Any, name: str = "") -> str:
        array = np.asarray(values, order="C")
        key = array.shape, array.dtype, xxhash.xxh3_128_digest(array.reshape(-1).data)
        if key not in self.added_constants:
            self.added_constants[key] = name = super().constant(array, name)
            self.known[name] = independence.constant(self.constants[name])
        return self.added_constants[key]

    def floats(self, values: Any) -> str:
        return self.constant(np.asarray(values, np.float32))

    def add_port(self, value: Value, side: Side) -> str:
        """Adds an input, whose rows are its first axis."""
        assert value.rows is not None
        name = self.new_name()
        self.ports[name], self.rows[name] = (value.type, [*value.shape[1:]]), value.rows.of
        self.known[name], self.sides[name] = value, side
        return name

    def replace(self, old: str, new: str) -> None:
        if self.resolve(new) != old:
            super().replace(old, new)

    def per_candidate(self, *names: str) -> bool:
        """Returns whether the values are float32, with some elements for each candidate."""
        return all(
            has_rows(value) and value.type == TensorProto.FLOAT and 0 not in value.shape
            for value in map(self.known.get, names)
            if value is not None
        )

    def shape(self, name: str) -> list[int]:
        return one_row(self.known[name])

    def array(self, name: str) -> NDArray[Any] | None:
        """Returns the elements of a value that follows from the weights alone."""
        if (tensor := self.constants.get(name)) is not None:
            return numpy_helper.to_array(tensor)
        value = self.known[name]
        if not isinstance(value, Value) or value.rows or value.counts_rows:
            return None
        if value.items is not None:
            return np.array(value.items, np.int64).reshape(self.shape(name))
        part = self.extract({name: name})
        if graph.input_names(part.graph):
            return None
        try:
            results: Any = ReferenceEvaluator(part).run(None, {})
        except NotImplementedError:
            return None
        return np.asarray(results[0])

    def reshape(self, name: str, shape: Iterable[int], axis: int = 0) -> str:
        """Takes the new shape for one row, and the axis that has the rows."""
        shape = list(shape)
        while self.shape(name) != shape or axis_of_rows(self.known[name]) != axis:
            node = self.producers.get(name)
            if node is None or node.op_type != "Reshape":
                return self.add(
                    "Reshape", name, self.constant([*shape[:axis], -1, *shape[axis + 1 :]])
                )
            name = self.resolve(node.input[0])
        return name

    def matrix(self, name: str) -> str:
        """Returns a row of a matrix for each candidate, with its elements in their order."""
        shape = self.shape(name)
        before, volume = volume_before_rows(self.known[name], shape), sizes.volume(shape)
        if before > 1:
            steps = self.reshape(name, [before, 1, volume // before], 1)
            name = self.add("Transpose", steps, perm=[1, 0, 2])
        return self.reshape(name, [1, volume])

    def laid_out(self, name: str, like: str, shape: Sequence[int] | None = None) -> str:
        """Undoes `matrix`. The rows go where `like` has them, whose shape is the default too."""
        value, shape = self.known[like], self.shape(like) if shape is None else shape
        if (before := volume_before_rows(value, shape)) > 1:
            steps = self.reshape(name, [1, before, sizes.volume(shape) // before])
            name = self.add("Transpose", steps, perm=[1, 0, 2])
        return self.reshape(name, shape, axis_of_rows(value))
