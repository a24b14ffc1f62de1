"""Recognises a padded sequence that is masked and then summed or averaged. That is a pooled bag."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from sparch._export.head import graph
from sparch._export.head.editor import Editor, one_row, rows_axis
from sparch._export.head.selection import INTEGERS, RESHAPES, Columns, Selections

COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


@dataclass(frozen=True)
class Sum:
    """A sum over a sequence. `factor` weights its rows; with `inverted`, its negation does."""

    output: str
    factor: str | None = None
    inverted: bool = False
    # The factor is [rows, 1, length], as in bmm, and not [rows, length, 1 or dim].
    transposed: bool = False


@dataclass(frozen=True)
class PaddedBag:
    output: str
    pooling: str
    padding_id: int


class PoolingFinder:
    def __init__(self, editor: Editor, selections: Selections) -> None:
        self.editor, self.selections, self.users = editor, selections, editor.users()
        self.known: Mapping[str, Any] = editor.known

    def only_user(self, name: str) -> Any:
        """Returns the one node that uses a value, if there is just one and its result is proved."""
        users = self.users.get(name, [])
        proved = len(users) == 1 and users[0] and rows_axis(self.known.get(users[0].output[0])) == 0
        return users[0] if proved else None

    def scalar(self, name: str) -> Any:
        """Returns the value of a constant that has a single element, or None."""
        node = self.editor.producers.get(name)
        tensor = self.editor.constants.get(name)
        if node is not None and node.op_type == "Constant":
            tensor = helper.get_attribute_value(node.attribute[0])
        array = (
            numpy_helper.to_array(tensor) if isinstance(tensor, TensorProto) else np.array(tensor)
        )
        return array.item() if array.size == 1 else None

    def sum_of(self, sequence: str) -> Sum | None:
        """`sequence` is [rows, length, dim]."""
        node, found = self.only_user(sequence), Sum("")
        if node is None:
            return None
        inputs, shape = [*node.input], one_row(self.known[sequence])
        if node.op_type == "MatMul" and inputs[1] == sequence:
            fits = one_row(self.known[inputs[0]]) == [1, 1, shape[1]]
            return Sum(node.output[0], inputs[0], transposed=True) if fits else None
        if node.op_type == "Mul":
            found = Sum("", inputs[inputs[0] == sequence])
        elif (
            node.op_type == "Where" and self.scalar(inputs[2 if inputs[1] == sequence else 1]) == 0
        ):
            found = Sum("", inputs[0], inverted=inputs[2] == sequence)
        if found.factor is not None:
            factor = self.known[found.factor]
            if rows_axis(factor) != 0 or one_row(factor) not in (shape, [*shape[:2], 1]):
                return None
            node = self.only_user(node.output[0])
        if node is None or node.op_type != "ReduceSum" or len(node.input) < 2:
            return None
        along_length = self.known[node.input[1]].items in ((1,), (-2,))
        return replace(found, output=node.output[0]) if along_length else None

    def compared_with(self, name: str, ids: Columns) -> set[int] | None:
        """If a value depends only on how `ids` compare with some numbers, it returns those."""
        numbers, seen, stack = set(), set(), [name]
        while stack:
            if (name := stack.pop()) in seen:
                continue
            seen.add(name)
            node = self.editor.producers.get(name)
            if name in self.selections.cells or name in self.editor.rows:
                return None
            if node is None or node.op_type == "Shape":
                continue
            takes_ids = [self.selections.columns_of(each) == [ids] for each in node.input]
            if not any(takes_ids):
                stack += filter(None, node.input)
            elif node.op_type == "Cast" and self.known[name].type == TensorProto.BOOL:
                numbers.add(0)
            elif node.op_type in COMPARISONS:
                numbers.add(self.scalar(node.input[takes_ids[0]]))
            else:
                return None
        return numbers if all(isinstance(number, int) for number in numbers) else None

    def evaluate(self, name: str, ids: Columns, values: NDArray[np.int64]) -> NDArray[Any]:
        model = self.editor.extract({"result": name})
        if ids.field not in graph.input_names(model.graph):
            return np.full((len(values), 1), np.nan)
        graph.take_counts_from(model.graph, dict.fromkeys(graph.COUNTS, ids.field))
        type_, (width,) = self.editor.ports[ids.field]
        matrix = np.zeros((len(values), width), helper.tensor_dtype_to_np_dtype(type_))
        matrix[:, ids.columns] = values - ids.offsets
        result: NDArray[Any] = graph.load(model).run(None, {ids.field: matrix})[0]
        return result

    def padded_bag(self, found: Sum, ids: Columns, rows: int) -> PaddedBag | None:
        """Tries the mask on bags of every length, with ids on each side of every threshold."""
        numbers = self.compared_with(found.factor, ids) if found.factor else None
        if not numbers or found.factor is None:
            return None
        near = {number + step for number in numbers for step in (-1, 0, 1)}
        length, random = len(ids.columns), np.random.default_rng(0)
        counts = np.tile(np.arange(length + 1), 1 + 64 // length)
        real = random.permuted(np.arange(length) < counts[:, None], axis=1)
        for padding in sorted(near):
            others = sorted(i for i in near | {0, rows - 1} if 0 <= i < rows and i != padding)
            values = np.where(real, random.choice(others or [padding], real.shape), padding)
            mask = self.evaluate(found.factor, ids, values)
            mask = np.logical_not(mask) if found.inverted else mask
            if (
                mask.ndim == 3
                and (mask == np.expand_dims(real, 1 if found.transposed else 2)).all()
            ):
                mean = self.mean_after(found.output, ids, values, counts)
                return PaddedBag(mean or found.output, "MEAN" if mean else "SUM", padding)
        return None

    def mean_after(
        self, name: str, ids: Columns, values: NDArray[np.int64], counts: NDArray[np.int64]
    ) -> str | None:
        """Returns the quotient, if a sum is divided by its length, and an empty bag gives 0."""
        while (node := self.only_user(name)) and node.op_type in (*RESHAPES, "Gather"):
            # A Gather with a scalar index that keeps every element only drops an axis.
            old, new = (one_row(self.known[each]) for each in (name, node.output[0]))
            drops_axis = node.input[0] == name and len(new) < len(old) and prod(new) == prod(old)
            if node.op_type == "Gather" and not drops_axis:
                return None
            name = node.output[0]
        if not node or node.op_type != "Div" or node.input[0] != name:
            return None
        same_shape = self.known[node.output[0]].shape == self.known[name].shape
        if not same_shape or not self.compared_with(node.input[1], ids):
            return None
        divisors = self.evaluate(node.input[1], ids, values).reshape(len(values), -1)
        right = np.where(counts[:, None] > 0, divisors == counts[:, None], divisors > 0)
        return str(node.output[0]) if right.all() else None

    def is_mask(self, found: Sum) -> bool:
        """Returns whether the factor has a value for each id, made from integers and no weights."""
        if found.factor is None or not (
            found.transposed or one_row(self.known[found.factor])[2] == 1
        ):
            return False
        editor = self.editor
        leaves = editor.behind([found.factor])[1]
        inputs = [name for name in leaves if name in editor.rows]
        constants = [editor.constants[name] for name in leaves if name in editor.constants]
        return (
            all(name in self.selections.fields for name in inputs)
            and any(editor.ports[name][0] in INTEGERS for name in inputs)
            and all(c.data_type in INTEGERS or self.scalar(c.name) is not None for c in constants)
        )
