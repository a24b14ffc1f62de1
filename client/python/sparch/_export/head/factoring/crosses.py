"""Follows cross layers, which compute `x * f(previous) + previous` from a joined input `x`.

Every such layer gives `x` times a factor, plus a constant. In DCN the factor is one number for each
candidate, so later linear layers can take `x` itself, side by side. In the low-rank DCNv2 it is a
sum of matrix products, which each side of `x` can be multiplied by without being joined.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparch._export.head.factoring.builder import Side
from sparch._export.head.factoring.elements import Elements, Numbers, classes
from sparch._export.head.factoring.linear import Layer, Scaled

# A layer has a low rank if it has at least this many outputs for each input.
LOW_RANK = 4


@dataclass(frozen=True)
class Cross:
    """Equals `x * (ones + the scalars + the layers' outputs) + offset`."""

    x: Numbers
    offset: NDArray[Any]
    ones: int = 0
    scalars: tuple[str, ...] = ()
    layers: tuple[Layer, ...] = ()

    def plus(self, other: "Cross") -> "Cross":
        """The longer one comes first, so that each layer builds on the factor of the one before."""
        a, b = sorted((self, other), key=lambda each: (-each.ones, -len(each.layers)))
        terms = a.ones + b.ones, a.scalars + b.scalars, a.layers + b.layers
        return Cross(self.x, a.offset + b.offset, *terms)


class Crosses:
    """Values are known here by their numbers, so that reshapes do not hide them."""

    def __init__(self, elements: Elements) -> None:
        self.elements, self.builder = elements, elements.builder
        self.layers: dict[bytes, Layer] = {}
        self.crosses: dict[bytes, Cross] = {}
        self.scaled: dict[str, Scaled] = {}

    def key(self, name: str) -> bytes:
        return self.elements.of(name).tobytes() if self.builder.per_candidate(name) else b""

    def note_layer(self, layer: Layer, output: str) -> None:
        positions, inputs = layer.columns.shape
        if positions == 1 and LOW_RANK * inputs <= len(layer.bias):
            self.layers[self.key(output)] = layer

    def follow(self, node: Any) -> bool:
        """Returns whether the node is a step of a cross layer."""
        builder, (output, *_) = self.builder, node.output
        if node.op_type not in ("Add", "MatMul", "Mul"):
            return False
        shape = builder.shape(output)
        for first, second in [node.input, node.input[::-1]][: 1 if node.op_type == "MatMul" else 2]:
            if not builder.per_candidate(first) or self.elements.of(first).size != np.prod(shape):
                continue
            if node.op_type == "Add":
                cross = self.sum(first, second, output)
            else:
                cross = self.product(first, second, node.op_type == "Mul")
            if cross is not None:
                self.note(cross, output)
                return True
        return False

    def product(self, x: str, factor: str, elementwise: bool) -> Cross | None:
        numbers = self.elements.of(x).ravel()
        if numbers.size == 1 or not self.builder.per_candidate(factor):
            return None
        if (self.elements.sides(numbers) == Side.MIXED).all():
            return None
        cross, width = (
            Cross(numbers, np.zeros(numbers.size, np.float32)),
            self.elements.of(factor).size,
        )
        if width == 1:
            return replace(cross, scalars=(self.builder.matrix(factor),))
        layer = self.layers.get(self.key(factor)) if elementwise and width == numbers.size else None
        return replace(cross, layers=(layer,)) if layer else None

    def sum(self, first: str, second: str, output: str) -> Cross | None:
        cross, layer = self.crosses.get(self.key(first)), self.layers.get(self.key(first))
        if cross is None and layer is None:
            return None
        if (constant := self.builder.array(second)) is not None:
            constant = np.broadcast_to(constant, self.builder.shape(output)).ravel()
            if layer is not None:
                self.layers[self.key(output)] = replace(layer, bias=layer.bias + constant)
            return cross and replace(cross, offset=cross.offset + constant)
        if cross is None:
            return None
        if self.key(second) == cross.x.tobytes():
            return replace(cross, ones=cross.ones + 1)
        other = self.crosses.get(self.key(second))
        return cross.plus(other) if other and np.array_equal(cross.x, other.x) else None

    def note(self, cross: Cross, output: str) -> None:
        builder = self.builder
        if not cross.layers:
            terms = [*([builder.floats(cross.ones)] if cross.ones else []), *cross.scalars]
            scale = functools.reduce(functools.partial(builder.add, "Add"), terms)
            self.scaled[output] = Scaled(cross.x, scale, cross.offset)
        elif cross.ones and not cross.scalars and not cross.offset.any():
            self.elements.rebuild(output, self.by_sides(cross))
        self.crosses[self.key(builder.resolve(output))] = cross

    def by_sides(self, cross: Cross) -> Numbers:
        builder, elements = self.builder, self.elements
        numbers = np.empty_like(cross.x)
        for own in classes(elements.sides(cross.x), 0):
            factor: list[str] = []
            for layer in cross.layers:
                # The bias is the weight of a column of ones, which saves a pass over the output.
                inputs = elements.shaped(layer.columns, *layer.columns.shape)
                inputs = builder.add(
                    "Pad", inputs, builder.constant([0, 0, 0, 1]), builder.floats(1)
                )
                bias = layer.bias[own] + (0 if factor else cross.ones)
                weights = builder.floats(np.vstack([layer.weights[:, own], bias]))
                factor = [builder.add("Gemm", inputs, weights, *factor)]
            product = builder.add("Mul", elements.shaped(cross.x[own], 1, len(own)), *factor)
            numbers[own] = elements.of(product).ravel()
        return numbers
