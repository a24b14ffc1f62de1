"""Factors a head, so that what depends on the request alone is computed once for each request.

A value with a row per candidate may have a *request form*, which has a row per request, and gives
the value when those rows are repeated. The head's rows must be proved independent.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from sparch._export.head import graph, independence, sizes
from sparch._export.head.editor import Editor, one_row
from sparch._export.head.graph import COUNTS, MAPPING
from sparch._export.head.layout import CANDIDATES, REQUESTS, Rows, Value
from sparch._export.head.selection import RESHAPES

# An input with this prefix is the request form of the one without it.
REQUEST_FORM = "/request form/"
# The values of the plain head get this prefix, so that no new one clashes with them.
PLAIN = "/plain/"
# A smaller share of the multiply-adds does not pay for repeating the rows inside the graph.
LEAST_SAVING = 0.05
PRODUCTS = ("Conv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN")


@dataclass(frozen=True)
class Block:
    """Some columns of a linear layer's input: a value, read as a matrix of this width."""

    name: str
    width: int
    # The BatchNormalization nodes on the way to the layer, each with the block's first column.
    norms: tuple[tuple[Any, int], ...] = ()


def multiply_adds(model: Any, rows: Mapping[str, str]) -> int:
    """Counts those of the matrix products, convolutions and recurrent layers, for one candidate."""
    known: dict[str, Any] = independence.analyse(model, rows)
    total = 0
    for node in model.graph.node:
        value = known[node.output[0]]
        if node.op_type in PRODUCTS and has_candidates(value):
            shapes = [one_row(known[name]) for name in node.input if name]
            total += multiply_adds_of(node, shapes, sizes.volume(value.shape))
    return total


def multiply_adds_of(node: Any, shapes: list[list[int]], outputs: int) -> int:
    """Takes the shapes of the node's inputs, and the size of its output."""
    options = attributes_of(node)
    match node.op_type:
        case "Conv":
            return outputs * sizes.volume(shapes[1][1:])
        case "MatMul":
            return outputs * shapes[0][-1]
        case "Gemm":
            return outputs * shapes[0][0 if options.get("transA") else 1]
        case "Einsum":
            terms, _, result = options["equation"].decode().replace(" ", "").partition("->")
            summed: dict[str, int] = {}
            for term, shape in zip(terms.split(","), shapes, strict=True):
                first, _, last = term.partition("...")
                summed |= zip(first, shape, strict=False)
                summed |= zip(last[::-1], shape[::-1], strict=False)
            return outputs * sizes.volume([n for label, n in summed.items() if label not in result])
    return sizes.volume(shapes[0][:2]) * (sizes.volume(shapes[1]) + sizes.volume(shapes[2]))


def has_candidates(value: Any) -> bool:
    return isinstance(value, Value) and value.rows is not None and value.rows.of == CANDIDATES


def attributes_of(node: Any) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def factored(model: Any, rows: Mapping[str, str], users: Collection[str]) -> Any:
    """Returns the factored head, or None if there is nothing to share. Both may take COUNTS.

    `users` are the request-only inputs. Those with a row per candidate get a request form.
    This edits `model`, so give it a copy.
    """
    rows = {**rows, MAPPING: CANDIDATES}
    outputs = {port.name: PLAIN + port.name for port in model.graph.output}
    graph.add_mapping(model.graph)
    inputs = [name for name in graph.input_names(model.graph) if name in rows]
    counts = {rows[name]: name for name in inputs}
    if REQUESTS not in counts and COUNTS[REQUESTS] in graph.input_names(model.graph):
        return None
    graph.take_counts_from(model.graph, counts)
    graph.rename(model.graph, {name: name for name in inputs}, PLAIN)
    editor = Editor(model, rows)
    forms = {n: REQUEST_FORM + n for n in inputs if n in users and rows[n] == CANDIDATES}
    editor.ports |= {form: editor.ports[name] for name, form in forms.items()}
    shared = {*forms.values(), *(name for name in inputs if rows[name] == REQUESTS)}
    factoring = Factoring(editor, forms)
    for node in model.graph.node:
        if not factoring.hoist(node):
            factoring.split(node)
    result = editor.extract(outputs, TensorProto.FLOAT)
    taken = graph.input_names(result.graph)
    return result if MAPPING in taken and not shared.isdisjoint(taken) else None


class Factoring:
    """Takes the nodes in order. `forms` has the request form of each value that has one."""

    def __init__(self, editor: Editor, forms: dict[str, str]) -> None:
        self.editor, self.forms = editor, forms
        self.known: dict[str, Any] = editor.known
        # The parts of weights, by their shape and hash, so that a shared layer is stored once.
        self.parts: dict[tuple[Any, bytes], str] = {}

    def per_candidate(self, name: str) -> bool:
        return has_candidates(self.known[name])

    def request_operand(self, name: str) -> str | None:
        """Returns what a node takes in place of a value, if it is run on the requests' rows."""
        value = self.known.get(name)
        if not name or name in self.forms:
            return self.forms.get(name, "")
        if not isinstance(value, Value) or value.rows:
            return None
        if not value.counts_rows:
            return name
        dims = value.items or ()
        if any(isinstance(dim, Rows) and dim.of not in COUNTS for dim in dims):
            return None
        return self.editor.sizes(
            [replace(d, of=REQUESTS) if isinstance(d, Rows) else d for d in dims]
        )

    def hoist(self, node: Any) -> bool:
        """Runs a node on the requests' rows, if none of its inputs depends on a candidate."""
        # A reshape cannot infer the rows of a value that has no elements.
        if not self.per_candidate(node.output[0]) or 0 in self.known[node.output[0]].shape:
            return False
        if self.is_repeat(node):
            self.forms[node.output[0]] = node.input[0]
            return True
        operands: list[Any] = [*map(self.request_operand, node.input)]
        if None in operands:
            return False
        for old, new in zip(node.output, self.editor.add_copy(node, operands), strict=True):
            if old and self.per_candidate(old):
                self.forms[old] = new
                self.editor.replace(old, self.repeat(new, self.known[old]))
        return True

    def is_repeat(self, node: Any) -> bool:
        """Returns whether the node gives each candidate its request's row."""
        if node.op_type != "Gather" or attributes_of(node).get("axis"):
            return False
        table, numbers = (self.known[name] for name in node.input)
        if not isinstance(table, Value) or not isinstance(numbers, Value):
            return False
        is_mapping = numbers.request_numbers and numbers.shape == (Rows(CANDIDATES),)
        return is_mapping and table.shape[0] == Rows(REQUESTS)

    def repeat(self, form: str, value: Any) -> str:
        """Returns `value`, given the same elements for each request, in any shape."""
        add, constant = self.editor.add, self.editor.constant
        rows, shape = value.rows, one_row(value)
        axis = value.shape.index(rows)
        before = sizes.volume(shape[:axis]) * rows.outer
        after = sizes.volume(shape[axis + 1 :]) * rows.inner
        flat = add("Reshape", form, constant([before, -1, after]))
        shape[axis] = -1
        return add("Reshape", add("Gather", flat, MAPPING, axis=1), constant(shape))

    def array(self, name: str) -> NDArray[Any] | None:
        """Returns a weight's values."""
        if (tensor := self.editor.constants.get(name)) is not None:
            return numpy_helper.to_array(tensor)
        node = self.editor.producers.get(name)
        if node is None or node.op_type != "Transpose":
            return None
        values = self.array(node.input[0])
        return None if values is None else values.transpose(attributes_of(node).get("perm"))

    def blocks(self, name: str, width: int) -> list[Block]:
        """Looks through joins, reshapes and normalisation for the blocks of a matrix."""
        node = self.editor.producers.get(name)
        if name in self.forms or node is None or not self.per_candidate(node.input[0]):
            return [Block(name, width)]
        shape = self.known[name].shape
        if node.op_type in RESHAPES:
            return self.blocks(node.input[0], width)
        if node.op_type == "Concat":
            axis = attributes_of(node)["axis"] % len(shape)
            if axis > shape.index(self.known[name].rows) and sizes.volume(shape[axis:]) == width:
                widths = [sizes.volume(self.known[part].shape[axis:]) for part in node.input]
                parts = zip(node.input, widths, strict=True)
                return [block for part, own in parts if own for block in self.blocks(part, own)]
        is_norm = node.op_type == "BatchNormalization" and shape[1:] == (width,)
        if is_norm and all(each in self.editor.constants for each in node.input[1:]):
            found, first = [], 0
            for block in self.blocks(node.input[0], width):
                found.append(replace(block, norms=(*block.norms, (node, first))))
                first += block.width
            return found
        return [Block(name, width)]

    def matrix(self, block: Block) -> str:
        """Returns a block's columns, with the requests' rows if it has a request form."""
        editor, name = self.editor, self.forms.get(block.name, block.name)
        # An input that reaches a concatenation as it is can become part of a group.
        if self.known[block.name].shape[1:] != (block.width,):
            name = editor.add("Reshape", name, editor.constant([-1, block.width]))
        for node, first in block.norms:
            vectors: list[Any] = [*map(self.array, node.input[1:])]
            own = [editor.constant(vector[first : first + block.width]) for vector in vectors]
            name = editor.add_copy(node, [name, *own])[0]
        return name

    def split(self, node: Any) -> None:
        """Splits a linear layer over joined inputs into one product for each side.

        It does not look through a sum or a difference, whose terms may be large and cancel.
        """
        if node.op_type not in ("Gemm", "MatMul") or not self.per_candidate(node.input[0]):
            return
        options, weights = attributes_of(node), self.array(node.input[1])
        bias = [name for name in node.input[2:] if name]
        if weights is None or weights.ndim != 2 or weights.dtype != np.float32:
            return
        scaled = options.get("alpha", 1) != 1 or options.get("beta", 1) != 1
        if scaled or options.get("transA") or any(self.known[name].rows for name in bias):
            return
        weights = weights.T if options.get("transB") else weights
        blocks = self.blocks(node.input[0], len(weights))
        sides = [block.name in self.forms for block in blocks]
        if all(sides) or not any(sides):
            return
        side_of_row = np.repeat(sides, [block.width for block in blocks])

        def product(side: bool, *addend: str) -> str:
            own = [self.matrix(block) for block in blocks if (block.name in self.forms) == side]
            joined = self.editor.add("Concat", *own, axis=1)
            part = np.ascontiguousarray(weights[side_of_row == side])
            key = part.shape, xxhash.xxh3_128_digest(part.data)
            if key not in self.parts:
                self.parts[key] = self.editor.constant(part)
            return self.editor.add("Gemm", joined, self.parts[key], *addend)

        output = self.known[node.output[0]]
        axis = output.shape.index(output.rows)
        outer = sizes.volume(output.shape[:axis]) * output.rows.outer
        inner = sizes.volume(output.shape[axis + 1 : -1]) * output.rows.inner
        as_matrix = replace(output, shape=(Rows(CANDIDATES, outer, inner), weights.shape[1]))
        result = product(False, self.repeat(product(True, *bias), as_matrix))
        if len(output.shape) != 2:
            shape = [-1 if isinstance(dim, Rows) else dim for dim in output.shape]
            result = self.editor.add("Reshape", result, self.editor.constant(shape))
        self.editor.replace(node.output[0], result)
