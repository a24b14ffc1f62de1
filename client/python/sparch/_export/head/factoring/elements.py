"""Follows single elements through joins, reshapes, slices and repeats.

A value that is computed, and not just moved, is a *source*. All elements of all sources are
numbered. The *numbers* of a value are an array of its shape for one row, which says what each
element is. Any selection of numbers can be built again, straight from the sources.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from sparch._export.head import sizes
from sparch._export.head.factoring.builder import Builder, Side
from sparch._export.head.selection import MOVES, RESHAPES

Numbers = NDArray[np.int64]


def without_repeats(numbers: Numbers, axes: Iterable[int]) -> Numbers:
    """Cuts to size 1 those of the axes along which the elements are only repeated."""
    for axis in axes:
        if (numbers == (first := numbers.take([0], axis))).all():
            numbers = first
    return numbers


def is_run(numbers: Numbers, axis: int = -1) -> bool:
    return bool((np.diff(numbers, axis=axis) == 1).all())


def classes(labels: NDArray[Any], axis: int) -> list[NDArray[np.intp]]:
    """Groups the positions along an axis, so that those in a group have the same labels."""
    slices = np.moveaxis(labels, axis, 0).reshape(labels.shape[axis], -1)
    kinds = np.unique(slices, axis=0, return_inverse=True)[1].ravel()
    return [np.flatnonzero(kinds == kind) for kind in range(kinds.max() + 1)]


def union(sides: NDArray[Any], axis: int | tuple[int, ...] | None = None) -> Any:
    return np.bitwise_or.reduce(sides, axis)


class Elements:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.sources: list[str] = []
        self.starts = [0]  # The first number of each source, and then the first unused one.
        self.numbers: dict[str, Numbers] = {}

    def of(self, name: str) -> Numbers:
        """Returns a value's numbers. One that has none yet becomes a source."""
        if name not in self.numbers:
            shape, start = self.builder.shape(name), self.starts[-1]
            self.sources.append(name)
            self.starts.append(start + sizes.volume(shape))
            self.numbers[name] = np.arange(start, self.starts[-1]).reshape(shape)
        return self.numbers[name]

    def source_of(self, numbers: Numbers) -> NDArray[np.intp]:
        """Returns, for each element, the position of its source in `sources`."""
        return np.searchsorted(self.starts, numbers, "right") - 1

    def sides(self, numbers: Numbers) -> NDArray[np.uint8]:
        """A constant that has a row for each candidate belongs to neither side, so it is MIXED."""
        sides = [self.builder.side(name) or Side.MIXED for name in self.sources]
        return np.array(sides, np.uint8)[self.source_of(numbers)]

    def follow(self, node: Any) -> bool:
        """Numbers a node's outputs, if it only moves elements."""
        builder, op = self.builder, node.op_type
        moved = [*node.input] if op == "Concat" else node.input[:1]
        is_reshape = op in (*RESHAPES, "Cast")
        if not is_reshape and op not in (*MOVES, "Expand", "GatherND", "Tile"):
            return False
        if not builder.per_candidate(*moved, *node.output):
            return False
        first = self.of(moved[0])
        if is_reshape or op == "Expand":
            shape = builder.shape(node.output[0])
            results: Any = [first.reshape(shape) if is_reshape else np.broadcast_to(first, shape)]
        else:
            feeds = {name: builder.array(name) for name in node.input[len(moved) :] if name}
            if any(array is None for array in feeds.values()):
                return False
            feeds |= {name: self.of(name) for name in moved}
            results = ReferenceEvaluator(node, opsets={"": builder.opset}).run(None, feeds)
        for name, numbers in zip(node.output, results, strict=True):
            self.numbers[name] = numbers.reshape(builder.shape(name))
        return True

    def like(self, name: str, numbers: Numbers) -> str:
        """Builds a value of the numbers' shape, which has its rows where `name` has them."""
        return self.builder.laid_out(self.build(numbers), name, numbers.shape)

    def rebuild(self, name: str, numbers: Numbers) -> None:
        """Replaces a value with one that is built from these numbers."""
        numbers = numbers.reshape(self.builder.shape(name))
        built = self.like(name, numbers)
        self.numbers.setdefault(built, numbers)
        self.builder.replace(name, built)

    def shaped(self, numbers: Numbers, *shape: int) -> str:
        """Builds a value that has this shape for one row, and its rows in the first axis."""
        return self.builder.reshape(self.build(numbers), shape)

    def build(self, numbers: Numbers) -> str:
        """Returns a value of any shape in which these elements follow one another for each row."""
        builder, numbers = self.builder, np.atleast_1d(numbers.squeeze())
        distinct = without_repeats(numbers, range(numbers.ndim))
        if distinct.size < numbers.size:
            shape = builder.constant([1, *numbers.shape])
            return builder.add("Expand", self.shaped(distinct, 1, *distinct.shape), shape)
        if numbers.ndim > 1 and is_run(numbers, -2) and not is_run(numbers):
            swapped, last = numbers.swapaxes(-1, -2), numbers.ndim
            order = [*range(last - 1), last, last - 1]
            return builder.add("Transpose", self.shaped(swapped, 1, *swapped.shape), perm=order)
        # Neighbours of one side are joined first, so that they can become a group.
        for labels in self.sides(numbers), self.source_of(numbers):
            for axis, length in enumerate(numbers.shape):
                slices = np.moveaxis(labels, axis, 0).reshape(length, -1)
                if (cuts := np.flatnonzero((slices[1:] != slices[:-1]).any(1)) + 1).size:
                    return self.join(
                        np.split(numbers, cuts, axis), sizes.volume(numbers.shape[:axis])
                    )
        return self.select(numbers.ravel())

    def join(self, parts: list[Numbers], outer: int) -> str:
        steps = [outer] if outer > 1 else []
        names = [self.shaped(part, 1, *steps, part.size // outer) for part in parts]
        return self.builder.add("Concat", *names, axis=1 + len(steps))

    def select(self, numbers: Numbers) -> str:
        """Takes some elements of a single source."""
        builder, source = self.builder, int(self.source_of(numbers[:1])[0])
        start, end = self.starts[source : source + 2]
        matrix, columns = builder.matrix(self.sources[source]), numbers - start
        if is_run(columns):
            if len(columns) == end - start:
                return matrix
            bounds = [columns[0]], [columns[-1] + 1], [1]
            return builder.add("Slice", matrix, *map(builder.constant, bounds))
        # A gather is the faster, the longer the pieces that it copies.
        breaks = np.flatnonzero(np.diff(columns) != 1) + 1
        piece = math.gcd(end - start, len(columns), columns[0], *breaks, *columns[breaks])
        pieces = builder.reshape(matrix, [1, (end - start) // piece, piece])
        return builder.add("Gather", pieces, builder.constant(columns[::piece] // piece), axis=1)
