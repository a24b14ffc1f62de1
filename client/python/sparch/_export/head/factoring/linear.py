"""Splits a linear layer over joined inputs into a product for each side."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparch._export.head import independence
from sparch._export.head.factoring import cost
from sparch._export.head.factoring.builder import Builder, Side, volume_before_rows
from sparch._export.head.factoring.elements import Elements, Numbers, is_run, union, without_repeats

# A difference may have weights this many times as large as those of its terms, and still be folded.
MAX_MAGNIFICATION = 16
# A narrower source is cheaper to join to others than to give a product of its own.
LEAST_OWN_WIDTH = 64
FUSED = ("LeakyRelu", "Relu", "Tanh")


@dataclass(frozen=True)
class Layer:
    """Computes `columns @ weights + bias`, at some positions, such as those of a history."""

    columns: Numbers  # [positions, inputs]
    weights: NDArray[Any]  # [inputs, outputs]
    bias: NDArray[Any]  # [outputs]

    def part(self, chosen: NDArray[Any]) -> "Layer":
        """Returns the product of some columns, without the bias."""
        return Layer(self.columns[:, chosen], self.weights[chosen], np.zeros_like(self.bias))


@dataclass(frozen=True)
class Scaled:
    """A source that equals `numbers * scale + offset`, with one scale for each candidate."""

    numbers: Numbers
    scale: str
    offset: NDArray[Any]


def layer_of(elements: Elements, node: Any) -> Layer | None:
    builder = elements.builder
    if node.op_type not in ("Gemm", "MatMul") or not builder.per_candidate(node.input[0]):
        return None
    options, weights = independence.attributes_of(node), builder.array(node.input[1])
    scaled = options.get("alpha", 1) != 1 or options.get("beta", 1) != 1
    if weights is None or weights.ndim not in (1, 2) or scaled or options.get("transA"):
        return None
    weights = weights.T if options.get("transB") else weights.reshape(len(weights), -1)
    bias = builder.array(node.input[2]) if any(node.input[2:]) else np.zeros(1, np.float32)
    if bias is None:
        return None
    bias = np.broadcast_to(bias.ravel(), weights.shape[1:])
    return Layer(elements.of(node.input[0]).reshape(-1, len(weights)), weights, bias)


def bias_after(builder: Builder, node: Any, outputs: int) -> NDArray[Any] | None:
    """Returns the vector, if the node adds one to a layer's outputs."""
    if node is None or node.op_type != "Add":
        return None
    for layer, vector in node.input, node.input[::-1]:
        bias, shape = builder.array(vector), builder.shape(layer)
        if bias is not None and bias.shape == (outputs,) == tuple(shape[-1:]):
            return bias
    return None


def fold_differences(elements: Elements, layer: Layer) -> Layer:
    """Moves the weights of `a - b` and `a + b` to `a` and `b`, if the layer takes those too.

    It leaves any other sum alone, because its terms may be large and cancel. These terms already
    add as much to the layer's rounding errors.
    """
    builder, columns = elements.builder, layer.columns
    places = {column.tobytes(): place for place, column in enumerate(columns.T)}
    sources = elements.source_of(columns)
    weights, kept = layer.weights, np.ones(columns.shape[1], bool)
    # The later source goes first, because an earlier one may be among its terms.
    for source in np.unique(sources)[::-1]:
        name = elements.sources[source]
        node, own = builder.producers.get(name), np.flatnonzero((sources == source).all(0))
        if node is None or node.op_type not in ("Add", "Sub") or not own.size:
            continue
        if not builder.per_candidate(*node.input):
            continue
        offsets = columns[:, own] - elements.starts[source]
        terms = [np.broadcast_to(elements.of(n), builder.shape(name)).ravel() for n in node.input]
        left, right = ([places.get(c.tobytes(), -1) for c in t[offsets].T] for t in terms)
        if -1 in (*left, *right) or not kept[left + right].all():
            continue
        moved, *present = (np.abs(weights[rows]).sum(1) for rows in (own, left, right))
        if (moved > MAX_MAGNIFICATION * sum(present)).any():
            continue
        weights, kept[own] = weights.copy(), False
        np.add.at(weights, left, weights[own])
        np.add.at(weights, right, weights[own] if node.op_type == "Add" else -weights[own])
    return layer if kept.all() else Layer(columns[:, kept], weights[kept], layer.bias)


class LinearLayers:
    def __init__(self, elements: Elements, scaled: Mapping[str, Scaled]) -> None:
        """`scaled` has the sources that a layer may look through, by their names."""
        self.elements, self.builder, self.scaled = elements, elements.builder, scaled
        self.users = self.builder.users()

    def split(self, layer: Layer, node: Any) -> bool:
        """Replaces the layer's output, if that saves work."""
        builder, elements, (output,) = self.builder, self.elements, node.output
        folded, positions = fold_differences(elements, layer), len(layer.columns)
        (_, first), *others = self.parts(folded)
        saves = others or first.columns.size < layer.columns.size
        # PyTorch writes a layer over several positions as two nodes. One Gemm saves a pass.
        user, *more = self.users.get(output, [None])
        bias = None if more else bias_after(builder, user, len(layer.bias))
        in_order = volume_before_rows(builder.known[output], builder.shape(output)) == 1
        fuses = bias is not None and in_order and is_run(layer.columns.ravel())
        if not (saves or self.scaled_columns(layer).any() or (fuses and positions > 1)):
            return False
        if bias is not None:
            folded, (output,) = replace(folded, bias=folded.bias + bias), user.output
        numbers = elements.of(self.apply(folded)).reshape(-1, len(layer.bias))
        elements.rebuild(output, np.broadcast_to(numbers, (positions, len(layer.bias))))
        return True

    def activate_before_reshape(self, node: Any) -> bool:
        """ONNX Runtime fuses an activation with a Gemm, but not across a reshape."""
        builder, elements = self.builder, self.elements
        reshape = builder.producers.get(node.input[0]) if node.op_type in FUSED else None
        if reshape is None or reshape.op_type != "Reshape":
            return False
        product = builder.producers.get(reshape.input[0])
        if product is None or product.op_type != "Gemm":
            return False
        (activated,) = builder.add_copy(node, product.output)
        elements.rebuild(node.output[0], elements.of(activated))
        return True

    def parts(self, layer: Layer) -> list[tuple[Side, Layer]]:
        """Returns the products that add up to the layer, with the request's first."""
        elements, columns, outputs = self.elements, layer.columns, len(layer.bias)
        sides = union(elements.sides(columns), 0)
        varies = (columns != columns[0]).any(0)
        for kind in False, True:
            # An item's product is kept apart only if fetching it and adding it cost less.
            items = (sides == Side.ITEM) & (varies == kind)
            if items.sum() * (outputs + cost.FETCH) <= outputs * (cost.FETCH + cost.PASS):
                sides[items] = Side.MIXED
        # Adding to a result copies less than joining a source that is much wider than that.
        sources = elements.source_of(columns[0])
        computed = np.array([name in self.builder.producers for name in elements.sources])
        wide = np.bincount(sources)[sources] >= max(2 * outputs, LEAST_OWN_WIDTH)
        alone = np.where(wide & computed[sources] & (sides == Side.MIXED), sources, -1)

        labels, found = np.stack([sides, varies, alone], 1), []
        for label in np.unique(labels, axis=0):
            chosen = np.flatnonzero((labels == label).all(1))
            part = layer.part(chosen[np.argsort(columns[0, chosen], kind="stable")])
            part = replace(part, columns=without_repeats(part.columns, [0]))
            found.append((Side(int(label[0])), without_duplicates(part)))
        return found

    def scaled_columns(self, layer: Layer) -> Any:
        is_scaled = np.array([name in self.scaled for name in self.elements.sources])
        return is_scaled[self.elements.source_of(layer.columns[0])] & (len(layer.columns) == 1)

    def apply(self, layer: Layer) -> str:
        """Returns a value with the layer's outputs at each position, or at one if all are equal."""
        builder, elements = self.builder, self.elements
        is_scaled, sources = self.scaled_columns(layer), elements.source_of(layer.columns[0])
        bias, terms = layer.bias, []
        for source in np.unique(sources[is_scaled]):
            part, scaled = layer.part(sources == source), self.scaled[elements.sources[source]]
            offsets = part.columns - elements.starts[source]
            product = self.apply(replace(part, columns=scaled.numbers[offsets]))
            terms.append(builder.add("Mul", product, scaled.scale))
            bias = bias + scaled.offset[offsets[0]].astype(np.float64) @ part.weights

        total = builder.floats(bias) if bias.any() else ""
        for side, part in [] if is_scaled.all() else self.parts(layer.part(~is_scaled)):
            matrix = elements.shaped(part.columns, *part.columns.shape)
            operands, shape = [matrix, builder.floats(part.weights)], [len(part.columns), len(bias)]
            if not total or total in builder.constants:
                total = builder.add("Gemm", *operands, *filter(None, [total]))
            elif side == Side.MIXED and self.positions(total, len(bias)) == shape[0]:
                total = builder.add("Gemm", *operands, builder.reshape(total, shape))
            else:
                total = self.sum(total, builder.add("Gemm", *operands), len(bias))
        for term in terms:
            total = builder.add("Add", total, term) if total else term
        return total

    def positions(self, name: str, outputs: int) -> int:
        return int(np.prod(self.builder.shape(name))) // outputs

    def sum(self, left: str, right: str, outputs: int) -> str:
        counts = [self.positions(name, outputs) for name in (left, right)]
        shapes = [[1, count, outputs] if max(counts) > 1 else [1, outputs] for count in counts]
        return self.builder.add("Add", *map(self.builder.reshape, (left, right), shapes))


def without_duplicates(layer: Layer) -> Layer:
    """Adds up the weights of equal columns that are neighbours."""
    is_new = np.r_[True, (layer.columns[:, 1:] != layer.columns[:, :-1]).any(0)]
    if is_new.all():
        return layer
    weights = np.add.reduceat(layer.weights, np.flatnonzero(is_new))
    return Layer(layer.columns[:, is_new], weights, layer.bias)
