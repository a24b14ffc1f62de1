"""Runs an operator on each side's block of its operands, as for FM and dot interactions."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparch._export.head import axes, independence, sizes
from sparch._export.head.factoring import cost
from sparch._export.head.factoring.builder import BROADCASTING, Side, axis_of_rows
from sparch._export.head.factoring.elements import (
    Elements,
    Numbers,
    classes,
    union,
    without_repeats,
)

# A block of the output of these is the same operator on blocks of the inputs. That also holds for
# elementwise operators and for reductions.
SEPARABLE = ("BatchNormalization", "Einsum", "Gemm", "LayerNormalization", "MatMul", "Softmax")
MAX_BLOCKS = 9  # Each of two axes may have three sides.
# Putting the blocks together again takes about this many passes over the output.
JOINING_PASSES = 3


def axes_in_step(elements: Elements, node: Any) -> list[axes.Axes] | None:
    """Returns the output's axis for each axis of each input, if the node may be run in blocks."""
    builder, op = elements.builder, node.op_type
    rule = axes.RULES.get(op)
    if rule is None or not (rule is axes.elementwise or op in SEPARABLE or op.startswith("Reduce")):
        return None
    values = [builder.known[name] for name in (*node.input, *node.output) if name]
    if len(node.output) > 1 or any(value.rows and value.rows.outer > 1 for value in values):
        return None
    rank = len(values[-1].shape)
    if op == "BatchNormalization":
        return [range(rank), *[[1]] * 4]
    found = [*rule(independence.node_of(node, builder.known), rank)]
    kept = [[axis for axis in each if axis is not None] for each in found]
    if any(len({*each}) < len(each) for each in kept):
        return None
    return found + [()] * (len(node.input) - len(found))


def aligned(sides: NDArray[Any], in_step: axes.Axes, rank: int) -> NDArray[Any]:
    """Returns what an operand adds to the sides of the output, in a shape that broadcasts."""
    kept = [axis for axis in in_step if axis is not None]
    sides = union(sides, tuple(own for own, axis in enumerate(in_step) if axis is None))
    others = tuple(axis for axis in range(rank) if axis not in kept)
    return np.expand_dims(np.transpose(sides, np.argsort(kept)), others)


def block_of(array: NDArray[Any], in_step: axes.Axes, block: Sequence[Any]) -> NDArray[Any]:
    for own, axis in enumerate(in_step):
        if axis is not None and array.shape[own] > 1:
            array = array.take(block[axis], own)
    return array


def split_into_blocks(elements: Elements, node: Any) -> None:
    """Numbers the output by blocks, if some of its elements depend on one side alone.

    The blocks take the node's place only if they save much. Otherwise they are there for a later
    layer or sum that can keep them apart.
    """
    builder, (output, *_) = elements.builder, node.output
    if (in_step := axes_in_step(elements, node)) is None:
        return
    moving = [name for name in node.input if name and builder.known[name].rows]
    if not builder.per_candidate(*moving):
        return
    shape = builder.shape(output)
    sides = np.zeros(shape, np.uint8)
    for name, own in zip(node.input, in_step, strict=True):
        if name in moving:
            sides |= aligned(elements.sides(elements.of(name)), own, len(shape))
    if (sides == Side.MIXED).all():
        return
    groups = [classes(sides, axis) for axis in range(len(shape))]
    arrays: dict[str, Any] = {name: builder.array(name) for name in node.input if name}
    arrays |= {name: elements.of(name) for name in moving}
    if sizes.volume([*map(len, groups)]) > MAX_BLOCKS or any(a is None for a in arrays.values()):
        return

    numbers = np.empty(shape, np.int64)
    for block in itertools.product(*groups):
        pairs = zip(node.input, in_step, strict=True)
        parts = [block_of(arrays[name], own, block) if name else None for name, own in pairs]
        numbers[np.ix_(*block)] = run_block(elements, node, parts)
    elements.numbers[output] = numbers
    saved = cost.of_node(node, builder.known) * (sides != Side.MIXED).mean()
    if saved > JOINING_PASSES * cost.PASS * sides.size:
        elements.rebuild(output, numbers)


def run_block(elements: Elements, node: Any, parts: list[Any]) -> Numbers:
    """Takes the numbers of each per-candidate operand, and the elements of each constant one."""
    builder, names = elements.builder, [*node.input]
    layouts = [builder.known[name] for name in names if name]
    # A product of two sides always has them in one order. Then it also serves as its own mirror
    # image, and the request's operand is on the right, where one copy serves all candidates.
    swapped = (
        node.op_type == "MatMul"
        and all(value.rows and axis_of_rows(value) < len(value.shape) - 2 for value in layouts)
        and union(elements.sides(parts[0])) < union(elements.sides(parts[1]))
    )
    if swapped:
        names, parts = names[::-1], [part.swapaxes(-1, -2) for part in parts[::-1]]
    operands = [
        name and (elements.like(name, part) if builder.known[name].rows else builder.constant(part))
        for name, part in zip(names, parts, strict=True)
    ]
    numbers = elements.of(builder.add_copy(node, operands)[0])
    return numbers.swapaxes(-1, -2) if swapped else numbers


def split_sum(elements: Elements, node: Any) -> bool:
    """Sums each side's terms first, if a sum or a mean runs over several sides."""
    builder, (terms, *others), (output, *_) = elements.builder, node.input, node.output
    if node.op_type not in ("ReduceMean", "ReduceSum") or not builder.per_candidate(terms):
        return False
    if (in_step := axes_in_step(elements, node)) is None:
        return False
    numbers = elements.of(terms)
    sides = elements.sides(numbers)
    for axis in (own for own, kept in enumerate(in_step[0]) if kept is None):
        groups = classes(union(sides, tuple({*range(sides.ndim)} - {axis})), 0)
        if not 1 < len(groups) < sides.shape[axis]:
            continue
        sums = []
        for group in groups:
            part = elements.like(terms, numbers.take(group, axis))
            (own,) = builder.add_copy(node, [part, *others])
            if node.op_type == "ReduceMean":
                own = builder.add("Mul", own, builder.floats(len(group) / sides.shape[axis]))
            sums.append(own)
        builder.replace(output, functools.reduce(functools.partial(builder.add, "Add"), sums))
        return True
    return False


def sum_as_product(elements: Elements, node: Any) -> bool:
    """Makes a weighted sum of a request's rows, or dot products with them, a matrix product."""
    builder, known = elements.builder, elements.builder.known
    product = builder.producers.get(node.input[0]) if node.op_type == "ReduceSum" else None
    if product is None or product.op_type != "Mul" or not builder.per_candidate(*product.input):
        return False
    history, other = sorted(product.input, key=builder.side)
    shape = builder.shape(history)
    if builder.side(history) != Side.REQUEST or len(shape) != 3 or min(shape[1:]) == 1:
        return False
    if (in_step := axes_in_step(elements, node)) is None or axis_of_rows(known[history]):
        return False
    summed = [kept is None for kept in in_step[0]]
    wanted = [
        shape[0],
        *(n if is_summed else 1 for n, is_summed in zip(shape[1:], summed[1:], strict=True)),
    ]
    if summed.count(True) != 1 or builder.shape(other) != wanted:
        return False
    if summed[2]:
        history = builder.add("Transpose", history, perm=[0, 2, 1])
    rows = builder.reshape(other, [shape[0], 1, max(wanted[1:])])
    result = builder.add("MatMul", rows, history)
    builder.replace(node.output[0], builder.laid_out(result, node.output[0]))
    return True


def broadcast_operands(elements: Elements, node: Any) -> Any:
    """Returns the node, or one in its place that broadcasts what the model repeats for it."""
    builder, operands = elements.builder, [*node.input]
    if node.op_type not in BROADCASTING:
        return node
    shapes = [builder.shape(name) for name in operands]
    whole = np.broadcast_shapes(*shapes)
    for index, name in enumerate(node.input):
        if name not in elements.numbers:
            continue
        others = {*range(len(shapes[index]))} - {axis_of_rows(builder.known[name])}
        numbers = without_repeats(elements.of(name), others)
        fewer = [*shapes[:index], [*numbers.shape], *shapes[index + 1 :]]
        if fewer != shapes and np.broadcast_shapes(*fewer) == whole:
            shapes, operands[index] = fewer, elements.like(name, numbers)
            elements.numbers.setdefault(operands[index], numbers)
    if operands == [*node.input]:
        return node
    (output,) = builder.add_copy(node, operands)
    builder.replace(node.output[0], output)
    return builder.producers[output]
