"""Follows a graph's arithmetic on sizes, and the operators that take their output's shape."""

import itertools
import math
from collections.abc import Callable, Sequence

from sparch._export.head.layout import Dim, Node, Rows, UnprovedError, Value


def factor(dim: Dim) -> int:
    """Returns a size without its count of rows."""
    return dim.outer * dim.inner if isinstance(dim, Rows) else dim


def volume(dims: Sequence[Dim]) -> int:
    return math.prod(map(factor, dims))


def size_of(dim: Dim) -> Dim:
    """Forgets where in an axis the rows lie, so that axes of one size are equal."""
    return Rows(dim.of, inner=factor(dim)) if isinstance(dim, Rows) else dim


def times(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    rows, count = (a, b) if isinstance(a, Rows) else (b, a)
    if isinstance(rows, Rows) and isinstance(count, int) and count > 0:
        return Rows(rows.of, inner=factor(rows) * count)
    raise UnprovedError("computes with the number of rows")


def divided(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Rows) or b == 0 or factor(a) % b or (isinstance(a, Rows) and b < 0):
        raise UnprovedError("computes with the number of rows")
    return Rows(a.of, inner=factor(a) // b) if isinstance(a, Rows) else a // b


def fold(node: Node) -> Sequence[Dim] | None:
    """Returns the elements of the output, if they follow from those of the inputs."""
    if any(value is None or value.items is None or len(value.shape) > 1 for value in node.inputs):
        return None
    match node.op, [value.items for value in node.inputs]:
        case "Reshape" | "Squeeze" | "Unsqueeze", [items, *_]:
            return [*items]
        case "Concat", parts:
            return [item for part in parts for item in part]
        case "Gather", [items, _]:
            return [items[index] for index in node.ints(1)]
        case "Slice", [items, *_] if node.ints(4) in ([], [1]):
            return [*items[node.ints(1)[0] : node.ints(2)[0]]]
        case "ConstantOfShape", [[1]] if "value" in node.attributes:
            fill: Value = node.attributes["value"]
            return fill.items
        case "Mul", [[a], [b]]:
            return [times(a, b)]
        case "Div", [[a], [b]] if isinstance(a, Rows):
            return [divided(a, b)]
    return None


def reshape(node: Node, target: list[Dim]) -> list[Dim]:
    """Elements keep their order, so the rows must fall within one of the new axes."""
    shape, rows = node.inputs[0].shape, node.inputs[0].rows
    if not node.attributes.get("allowzero"):
        target = [shape[axis] if dim == 0 else dim for axis, dim in enumerate(target)]
    total = Rows(rows.of, inner=volume(shape)) if rows else volume(shape)
    if -1 in target:
        others = [dim for dim in target if dim != -1]
        counted = any(isinstance(dim, Rows) for dim in others)
        target[target.index(-1)] = divided(volume(shape) if counted else total, volume(others))
    if [*itertools.accumulate([1, *target], times)][-1] != total:
        raise UnprovedError("fits only some numbers of rows")
    if rows:
        old, new = shape.index(rows), [isinstance(dim, Rows) for dim in target].index(True)
        outer, rest = divmod(volume(shape[:old]) * rows.outer, volume(target[:new]))
        inner, more = divmod(volume(shape[old + 1 :]) * rows.inner, volume(target[new + 1 :]))
        if rest or more:
            raise UnprovedError("moves elements between rows")
        target[new] = Rows(rows.of, outer, inner)
    return target


def expand(node: Node, target: list[Dim]) -> list[Dim]:
    pairs = [*itertools.zip_longest(node.inputs[0].shape[::-1], target[::-1], fillvalue=1)][::-1]
    if any(1 not in (own, wanted) and size_of(own) != wanted for own, wanted in pairs):
        raise UnprovedError("fits only some numbers of rows")
    return [wanted if own == 1 else own for own, wanted in pairs]


def tile(node: Node, repeats: list[Dim]) -> list[Dim]:
    return [
        Rows(own.of, own.outer * count, own.inner)
        if isinstance(own, Rows) and isinstance(count, int) and count > 0
        else times(own, count)
        for own, count in zip(node.inputs[0].shape, repeats, strict=True)
    ]


# Each takes the elements of the operator's last input, and returns the output's shape.
SHAPERS: dict[str, Callable[[Node, list[Dim]], list[Dim]]] = {
    "ConstantOfShape": lambda _, target: target,
    "Expand": expand,
    "Reshape": reshape,
    "Tile": tile,
}
