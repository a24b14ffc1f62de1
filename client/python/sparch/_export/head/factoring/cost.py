"""Estimates what a graph costs for each row, in the time of one multiply-add."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sparch._export.head import axes, independence, sizes
from sparch._export.head.editor import one_row
from sparch._export.head.factoring.builder import has_rows
from sparch._export.head.layout import CANDIDATES
from sparch._export.head.selection import MOVES, RESHAPES

# This is the cost of each element of an operator that is bound by memory, such as a sum or a copy.
PASS = 8
# This is the cost of each element that a server must fetch from a table or from the item cache.
FETCH = 16
PRODUCTS = ("Conv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN")


@dataclass(frozen=True)
class Cost:
    multiply_adds: int
    total: int  # This also has the other operators, and the inputs.


def declare(model: Any, multiply_adds: int) -> None:
    """Notes a graph's multiply-adds for each candidate, by which a server sizes its slices."""
    model.metadata_props.add(key="sparch.multiply_adds", value=str(multiply_adds))


def multiply_adds(proto: Any, known: Mapping[str, Any]) -> int:
    """Counts those of a matrix product, a convolution or a recurrent layer, for one row."""
    node, result = independence.node_of(proto, known), known[next(filter(None, proto.output))]
    shapes, outputs = [one_row(value) for value in node.inputs if value], sizes.volume(result.shape)
    match node.op:
        case "Conv":
            return outputs * sizes.volume(shapes[1][1:])
        case "MatMul":
            return outputs * shapes[0][-1]
        case "Gemm":
            return outputs * shapes[0][0 if node.attributes.get("transA") else 1]
        case "Einsum":
            *terms, kept = axes.einsum_labels(node, len(result.shape))
            lengths: dict[str | int, int] = {}
            for term, shape in zip(terms, shapes, strict=True):
                lengths |= zip(term, shape, strict=True)
            return outputs * sizes.volume([n for label, n in lengths.items() if label not in kept])
    return sizes.volume(shapes[0][:2]) * (sizes.volume(shapes[1]) + sizes.volume(shapes[2]))


def volume(names: Iterable[str], known: Mapping[str, Any], rows: str) -> int:
    return sum(sizes.volume(known[n].shape) for n in names if n and has_rows(known[n], rows))


def is_alias(node: Any, known: Mapping[str, Any]) -> bool:
    """Returns whether a node's output has the very elements of its first input, in their order."""
    return node.op_type in RESHAPES or any(
        known[n] is known[node.output[0]] for n in node.input[:1]
    )


def of_node(node: Any, known: Mapping[str, Any], rows: str = CANDIDATES) -> int:
    if is_alias(node, known) or not (written := volume(node.output, known, rows)):
        return 0
    if node.op_type in PRODUCTS:
        return multiply_adds(node, known)
    read = 0 if node.op_type in MOVES else max(volume([n], known, rows) for n in node.input)
    return PASS * max(read, written)


def of_graph(
    nodes: Iterable[Any], inputs: Iterable[str], known: Mapping[str, Any], rows: str = CANDIDATES
) -> Cost:
    """Returns the cost for each of `rows`. A sum of elementwise products has multiply-adds too."""
    products, total, multiplied = 0, FETCH * volume(inputs, known, rows), set()
    for node in nodes:
        total += (own := of_node(node, known, rows))
        if node.op_type in PRODUCTS:
            products += own
        elif node.op_type == "Mul":
            multiplied.add(node.output[0])
        elif node.op_type == "ReduceSum" and node.input[0] in multiplied:
            products += volume(node.input[:1], known, rows)
    return Cost(products, total)
