"""Says, for each ONNX operator, which axes of its inputs run in step with an axis of its output.

Input axis `a` runs in step with output axis `b` if the output's elements at index i of `b` are
computed only from index i of `a`, and in the same way for every i. An axis of size 1 may be
broadcast. An operator that is not listed is never proved.
"""

from collections.abc import Callable, Iterable, Sequence

from sparch._export.head.layout import Node, UnprovedError

# For each axis of an input, the output's axis that runs in step with it, if there is one.
Axes = Sequence[int | None]
# It takes the output's rank. Inputs past the end of its result have no axis in step.
Rule = Callable[[Node, int], Sequence[Axes]]


def elementwise(node: Node, rank: int) -> list[Axes]:
    if any(value and len(value.shape) > rank for value in node.inputs):
        raise UnprovedError("has an operand with more axes than its result")
    return [range(rank - len(value.shape), rank) if value else () for value in node.inputs]


def across(mixed: Callable[[Node], Iterable[int]], operands: int | None = 1) -> Rule:
    """Makes the rule of an operator whose first `operands` are elementwise but for some axes."""

    def rule(node: Node, rank: int) -> list[Axes]:
        lost = {axis % rank for axis in mixed(node)}
        aligned = elementwise(node, rank)[:operands]
        return [[None if axis in lost else axis for axis in axes] for axes in aligned]

    return rule


def axis_or(default: int) -> Callable[[Node], list[int]]:
    return lambda node: [node.attributes.get("axis", default)]


def trailing_axes(node: Node) -> range:
    return range(node.attributes.get("axis", -1) % node.rank(0), node.rank(0))


def padded_axes(node: Node) -> list[int]:
    pads, axes = node.ints(1), node.ints(3) or range(node.rank(0))
    return [axis for i, axis in enumerate(axes) if pads[i] or pads[i + len(axes)]]


def channel_axis(node: Node) -> list[int]:
    if node.attributes.get("training_mode"):
        raise UnprovedError("takes statistics of the batch")
    return [1]


def reduction(reduced: Callable[[Node], list[int]]) -> Rule:
    def rule(node: Node, rank: int) -> list[Axes]:
        own = range(node.rank(0))
        lost = {own[axis] for axis in reduced(node) or own}
        kept = [axis for axis in own if rank == len(own) or axis not in lost]
        return [[None if axis in lost else kept.index(axis) for axis in own]]

    return rule


def unsqueeze(node: Node, rank: int) -> list[Axes]:
    added = {axis % rank for axis in node.ints(1)}
    return [[axis for axis in range(rank) if axis not in added]]


def transpose(node: Node, rank: int) -> list[Axes]:
    order = node.attributes.get("perm", range(rank)[::-1])
    return [[order.index(axis) for axis in range(rank)]]


def matmul(node: Node, rank: int) -> list[Axes]:
    left, right = node.rank(0), node.rank(1)
    if right == 1:
        return [[*range(rank), None]]
    if left == 1:
        return [[None], [*range(rank - 1), None, rank - 1]]
    return [[*range(rank - left, rank - 1), None], [*range(rank - right, rank - 2), None, rank - 1]]


def gemm(node: Node, rank: int) -> list[Axes]:
    left = [None, 0] if node.attributes.get("transA") else [0, None]
    right = [1, None] if node.attributes.get("transB") else [None, 1]
    return [left, right, *elementwise(node, rank)[2:]]


def einsum_labels(node: Node, rank: int) -> list[list[str | int]]:
    """Returns a label for each axis of each input, and last those of the output."""

    def labels(term: str, count: int) -> list[str | int]:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - count, 0), *after]

    terms, arrow, result = node.attributes["equation"].decode().replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    inputs = [labels(term, node.rank(index)) for index, term in enumerate(terms.split(","))]
    return [*inputs, labels(result, rank)]


def einsum(node: Node, rank: int) -> list[Axes]:
    *inputs, result = einsum_labels(node, rank)
    places = {label: axis for axis, label in enumerate(result)}
    return [[*map(places.get, labels)] for labels in inputs]


def gather(node: Node, rank: int) -> list[Axes]:
    axis = node.attributes.get("axis", 0) % node.rank(0)
    end = axis + node.rank(1)
    return [[*range(axis), None, *range(end, rank)], range(axis, end)]


def gather_elements(node: Node, rank: int) -> list[Axes]:
    return [*across(axis_or(0))(node, rank), range(rank)]


def gather_nd(node: Node, rank: int) -> list[Axes]:
    *outer, depth = node.inputs[1].shape
    batch = range(node.attributes.get("batch_dims", 0))
    return [[*batch, *[None] * depth, *range(len(outer), rank)], [*range(len(outer)), None]]


def scatter_elements(node: Node, rank: int) -> list[Axes]:
    """Smaller indices are not broadcast: they leave the rest of that axis as it is."""
    data, indices, updates = (value.shape for value in node.inputs)
    axis = node.attributes.get("axis", 0) % rank
    return [
        [a if a != axis and data[a] == indices[a] == updates[a] else None for a in range(rank)]
    ] * 3


def scatter_nd(node: Node, rank: int) -> list[Axes]:
    *outer, depth = node.inputs[1].shape
    rest = range(depth, rank)
    return [[*[None] * depth, *rest], [None] * node.rank(1), [*[None] * len(outer), *rest]]


def recurrent(node: Node, rank: int) -> list[Axes]:
    if node.attributes.get("layout"):
        raise UnprovedError("has its batch first")
    batch = [None, rank - 2, None]
    weights = [[None] * len(value.shape) if value else [] for value in node.inputs[1:4]]
    return [batch, *weights, [rank - 2], batch, batch]


RULES_BY_NAMES: dict[str, Rule] = {
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf
    Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less
    LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where
    Xor""": elementwise,
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare Squeeze""": reduction(lambda node: node.ints(1)),
    "ArgMax ArgMin": reduction(axis_or(0)),
    "Hardmax LogSoftmax LpNormalization Softmax TopK": across(axis_or(-1)),
    "LayerNormalization RMSNormalization": across(trailing_axes, operands=None),
    "AveragePool Conv InstanceNormalization MaxPool": across(lambda node: range(1, node.rank(0))),
    "BatchNormalization": across(channel_axis),
    "Concat": across(axis_or(0), operands=None),
    "CumSum": across(lambda node: node.ints(1)),
    "Pad": across(padded_axes),
    "Slice": across(lambda node: node.ints(3) or range(len(node.ints(1)))),
    "Split": across(axis_or(0)),
    "Trilu": across(lambda _: (-2, -1)),
    "GRU LSTM RNN": recurrent,
    "EyeLike Range": lambda *_: [],
    "Einsum": einsum,
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "Gemm": gemm,
    "MatMul": matmul,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "Transpose": transpose,
    "Unsqueeze": unsqueeze,
}
RULES = {op: rule for names, rule in RULES_BY_NAMES.items() for op in names.split()}
# The rule of any other operator holds only for its first output.
MANY_OUTPUTS = ("GRU", "LSTM", "RNN", "Split", "TopK")
