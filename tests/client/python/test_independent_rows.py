"""The proof that a head's rows are independent, against ONNX's reference evaluator."""

import collections
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from sparch._export.head import axes, independence, sizes
from sparch._export.head.layout import CANDIDATES, REQUESTS, Value, ids_of

MAPPING, OPSET = "candidate_to_request", 23
# The counts of rows are also sizes of other axes, so that many wrong graphs still run.
COUNTS = [3, 1, 2]
ROWS = {
    "x": CANDIDATES,
    "y": CANDIDATES,
    MAPPING: CANDIDATES,
    "user": REQUESTS,
    "history": ids_of("history"),
    "history.lengths": REQUESTS,
    "clicks.lengths": REQUESTS,
}
RANDOM = np.random.default_rng(0)
WHOLE = {
    "x": RANDOM.normal(size=(6, 6)).astype("f4"),
    "y": RANDOM.normal(size=(6, 2, 3)).astype("f4"),
    MAPPING: np.repeat(np.arange(3), COUNTS),
    "user": RANDOM.normal(size=(3, 6)).astype("f4"),
    "history": RANDOM.normal(size=(6, 2)).astype("f4"),
    "history.lengths": np.array([1, 3, 2]),
    "clicks.lengths": np.array([2, 1, 1]),
}
# Each has the requests and the candidates of a run that a server may make.
PARTS = [
    {REQUESTS: range(1), CANDIDATES: range(1, 3), ids_of("history"): range(1)},
    {REQUESTS: range(2, 3), CANDIDATES: range(5, 6), ids_of("history"): range(4, 6)},
    {REQUESTS: range(1, 3), CANDIDATES: range(3, 6), ids_of("history"): range(1, 6)},
]


def model_of(nodes, constants=(), outputs=()):
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(value.dtype), [None, *value.shape[1:]]
        )
        for name, value in WHOLE.items()
    ]
    ports = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "head", inputs, ports, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])


def run(model, part=None):
    feed = {name: value[part[ROWS[name]]] if part else value for name, value in WHOLE.items()}
    feed[MAPPING] = feed[MAPPING] - feed[MAPPING][0]
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feed, intermediate=True)


def take(whole, value, part):
    """Returns what a run on `part` must give, if `value` describes `whole` rightly."""
    if value.rows is None:
        return whole
    rows, axis = value.rows, value.shape.index(value.rows)
    picks = np.arange(whole.shape[axis]).reshape(rows.outer, -1, rows.inner)[:, part[rows.of]]
    return whole.take(picks.ravel(), axis)


class RandomGraph:
    """Adds random nodes, and keeps those that run on the whole batch."""

    def __init__(self, seed):
        self.random, self.values = random.Random(seed), dict(WHOLE)
        self.nodes, self.constants = [], []
        # Nodes build on proved values, since nothing that follows an unproved one is checked.
        self.pool = ["x", "y", "user", "history"]

    def constant(self, value, dtype="i8"):
        name = f"c{len(self.constants)}"
        self.values[name] = np.array(value, dtype)
        self.constants.append(numpy_helper.from_array(self.values[name], name))
        return name

    def weights(self, shape):
        return self.constant(np.reshape(range(1, int(np.prod(shape)) + 1), shape) % 7 + 0.5, "f4")

    def add(self, op, *inputs, outputs=1, **attributes):
        names = [f"v{len(self.nodes)}_{i}" for i in range(outputs)]
        node = helper.make_node(op, inputs, names, **attributes)
        evaluator = ReferenceEvaluator(node, opsets={"": OPSET})
        with np.errstate(all="ignore"):
            results = evaluator.run(None, {name: self.values[name] for name in inputs})
        if not all(0 < np.size(result) < 2000 for result in results):
            raise ValueError("the result is empty or large")
        self.values |= zip(names, results, strict=True)
        self.nodes.append(node)
        return names[0]

    def size(self):
        """Returns one size of a shape: a constant, or arithmetic on that of some axis."""
        pick = self.random.choice
        if pick([True, False]):
            return self.constant([pick([-1, 1, 1, 2, 3, 6])])
        size = self.add("Shape", pick(["x", "x", "user", *self.pool]))
        size = self.add("Gather", size, self.constant([pick([0, 0, -1])]))
        for op in pick([[], [], ["Mul"], ["Mul", "Div"], ["Div"], ["Add"]]):
            size = self.add(op, size, self.constant([pick([2, 3, 6])]))
        return size

    def step(self):
        pick, add, constant = self.random.choice, self.add, self.constant
        a = pick(self.pool)
        shape = self.values[a].shape
        rank, axis = len(shape), self.random.randrange(-len(shape), len(shape))
        order = self.random.sample(range(rank), rank)
        letters = "abcdefgh"[:rank]

        def some_shape(*more):
            return [pick([1, 2, 3, 6]) for _ in range(pick([0, 1, 2]))] + [*more]

        def other(fitting=None):
            alike = [name for name in self.pool if self.values[name].shape[-1:] == shape[-1:]]
            fitting = fitting or [pick([1, dim]) for dim in shape][pick([0, 0, 1]) :]
            return pick([pick(self.pool), pick(alike), self.weights(fitting)])

        def target(*last):
            return add("Concat", *(self.size() for _ in range(pick([1, 2]))), *last, axis=0)

        def indices(wanted):
            own = add("ArgMax", pick(["y", "y", a]), axis=pick([1, -1]), keepdims=pick([0, 1]))
            mapping = add("Unsqueeze", MAPPING, constant([pick([0, 1, 1])]))
            fixed = constant(np.reshape(range(int(np.prod(wanted))), wanted) % 2)
            return pick([own, MAPPING, mapping, fixed, fixed])

        def einsum():
            b = other()
            second = self.random.sample(letters + "z", self.values[b].ndim)
            result = sorted({*letters, *second})
            result = "".join(self.random.sample(result, pick(range(len(result))) + 1))
            equation = f"{letters},{''.join(second)}" + pick(["", f"->{result}", f"->{result}"])
            return add("Einsum", a, b, equation=pick([equation, equation.replace("a", "...")]))

        def gemm():
            factors = (pick(["x", self.weights([6, 6])]) for _ in range(2))
            bias = pick(["x", self.weights([6]), self.weights([6, 1])])
            return add("Gemm", *factors, bias, transA=flag, transB=pick([0, 1]))

        def scatter():
            picks = pick([add("ArgMax", a, axis=axis), constant(np.zeros([1] * rank))])
            updates = add("Cast", picks, to=TensorProto.FLOAT)
            return add("ScatterElements", a, picks, updates, axis=axis)

        keep, flag = {"keepdims": pick([0, 1])}, pick([0, 1])
        gates = [1, 6, shape[-1]], [1, 6, 2]
        steps = [
            lambda: add(pick(["Add", "Mul", "Max"]), *self.random.sample([a, other()], 2)),
            lambda: add(pick(["Softmax", "LogSoftmax", "LpNormalization"]), a, axis=axis),
            lambda: add("ReduceMean", a, constant(order[: pick([0, 1, 1, 2])]), **keep),
            lambda: add("Cast", add("ArgMin", a, axis=axis, **keep), to=TensorProto.FLOAT),
            lambda: add("Cast", pick([self.size(), MAPPING]), to=TensorProto.FLOAT),
            lambda: add("CumSum", a, constant(axis)),
            lambda: add("Transpose", a, perm=order),
            lambda: add("Transpose", a),
            lambda: add("Unsqueeze", a, constant([axis])),
            lambda: add("Squeeze", a, *pick([[], [constant([axis])]])),
            lambda: add("Reshape", a, constant(self.random.sample(s := some_shape(-1), len(s)))),
            lambda: add("Reshape", a, constant([0, *some_shape(-1)])),
            lambda: add("Reshape", a, target(constant([pick([-1, -1, 2, 6])]))),
            lambda: add("Reshape", a, add("Shape", other())),
            lambda: add("Expand", pick([a, other()]), pick([target(), add("Shape", a)])),
            lambda: add("Tile", a, constant([pick([1, 2]) for _ in shape])),
            lambda: add("Tile", self.weights([2, 3]), target(constant([1]))),
            lambda: add("ConstantOfShape", target()),
            lambda: add("Concat", a, pick([a, other(shape)]), axis=axis),
            lambda: add("Split", a, axis=axis % rank, num_outputs=2, outputs=2),
            lambda: add("TopK", a, constant([pick([1, shape[axis]])]), axis=axis, outputs=2),
            lambda: add("Slice", a, *(constant([n]) for n in (-1, -99, axis, -1))),
            lambda: add("Slice", a, constant([flag]), pick([constant([99]), self.size()])),
            lambda: add("Pad", a, constant([pick([0, 0, 1]) for _ in range(2 * rank)])),
            lambda: add("Trilu", a),
            lambda: add("MatMul", a, other(some_shape(shape[-1], 3))),
            lambda: add("MatMul", other(some_shape(shape[-2])), a),
            gemm,
            einsum,
            scatter,
            lambda: add("Gather", pick([a, "user", other()]), indices(some_shape()), axis=axis),
            lambda: add("GatherElements", a, indices(shape), axis=axis),
            lambda: add("GatherND", pick([a, "user"]), indices(some_shape(1)), batch_dims=flag),
            lambda: add("ScatterND", a, constant([[1], [0]]), add("Gather", a, constant([0, 1]))),
            lambda: add("LayerNormalization", a, other(shape[axis:]), axis=axis),
            lambda: add("BatchNormalization", a, *[self.weights(shape[1:2])] * 4),
            lambda: add("GRU", a, *map(self.weights, gates), hidden_size=2, outputs=2),
            lambda: add("Conv", a, self.weights([2, shape[1], 2])),
        ]
        return pick(steps)()

    def build(self, rounds, steps):
        for _ in range(rounds):
            made = []
            for _ in range(steps):
                try:
                    made.append(self.step())
                except Exception:  # The reference evaluator has no error type of its own.
                    continue
            model = model_of(self.nodes, self.constants)
            known = independence.analyse(model, ROWS)
            self.pool += [name for name in made if isinstance(known[name], Value)]
        return known


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_proved_value_of_a_random_graph_is_the_same_in_slices():
    verdicts = collections.defaultdict(set)
    for seed in range(40):
        graph = RandomGraph(seed)
        known = graph.build(rounds=4, steps=25)
        nodes = [node for node in graph.nodes if isinstance(known[node.output[0]], Value)]
        for node in graph.nodes:
            verdicts[node.op_type].add(isinstance(known[node.output[0]], Value))
        for part in PARTS:
            for name, actual in run(model_of(nodes, graph.constants), part).items():
                value = known.get(name)
                if isinstance(value, Value) and not (value.counts_rows or value.request_numbers):
                    expected, where = take(graph.values[name], value, part), f"{seed}: {name}"
                    assert np.shape(actual) == np.shape(expected), where
                    pairs = zip(value.shape, np.shape(actual), strict=True)
                    assert all(dim in (size, value.rows) for dim, size in pairs), where
                    np.testing.assert_allclose(actual, expected, 1e-3, 1e-3, err_msg=where)
    # The graphs must be varied enough for this test to mean something.
    assert [op for op, seen in verdicts.items() if True not in seen] == []
    assert sum(len(seen) == 2 for seen in verdicts.values()) >= 25


def test_every_listed_operator_exists():
    assert all(onnx.defs.has(op) for op in {*axes.RULES, *sizes.SHAPERS} - {"Swish"})


def obstacles(model):
    return independence.obstacles(model, independence.analyse(model, ROWS))


def parse(body):
    text = f'<ir_version: 10, opset_import: ["": {OPSET}]> head () => () {{ {body} }}'
    numbers = {"zero": 0, "one": 1, "first": [0], "second": [1], "last": [-1], "end": [2**63 - 1]}
    arrays = {name: np.array(value) for name, value in numbers.items()}
    arrays |= {"steps": np.arange(2), "fill": np.ones((1, 2), "f4")}
    constants = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    return model_of(onnx.parser.parse_model(text).graph.node, constants, ["score"])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("s = Softmax<axis=0>(x)  score = Relu(s)", "Softmax (s) works across candidates"),
        ("score = Add(x, user)", "lines up axes that may have different sizes"),
        ("t = Transpose(x)  score = MatMul(x, t)", "pairs rows with each other"),
        ("score = Transpose(x)", "first axis"),
        ("score = Identity(history)", "first axis"),
        ("score = Identity(fill)", "first axis"),
        ("score = Gather(x, candidate_to_request)", "other than to pick a request's row"),
        ("n = Shape<end=1>(x)  s = Squeeze(n)  score = Range(zero, s, one)", "number of rows"),
        ("score = RandomUniformLike(x)", "not an operator that the proof knows"),
        ("score = custom.Relu(x)", "not an operator that the proof knows"),
        ("top, score = MaxPool<kernel_shape=[2]>(y)", "further output"),
        ("score = MatMul(x, fill)", "fit only some numbers of rows, or none"),
    ],
)
def test_the_reason_names_the_first_obstacle(body, reason):
    assert reason in obstacles(parse(body))["score"]


PADDING = """
    totals = CumSum("history.lengths", zero)
    offsets = Concat<axis=0>(first, totals)
    starts = Slice(offsets, first, last)
    start = Unsqueeze(starts, second)
    ends = Slice(offsets, second, end)
    stop = Unsqueeze(ends, second)
    positions = Add(start, steps)
    inside = Less(positions, stop)
    shifted = Add(positions, one)
    picks = Where(inside, shifted, zero)
    table = Concat<axis=0>(fill, history)
    padded = Gather(table, picks)
    score = Gather(padded, candidate_to_request)
"""


def test_padding_a_sequence_is_proved():
    model = parse(PADDING)
    assert obstacles(model) == {}
    for part in PARTS:
        assert np.array_equal(run(model, part)["score"], run(model)["score"][part[CANDIDATES]])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("history.lengths", "clicks.lengths"),
        ("CumSum", "CumSum<reverse=1>"),
        ("(first, totals)", "(second, totals)"),
        ("Unsqueeze(ends", "Unsqueeze(starts"),
        ("Unsqueeze(ends, second", "Unsqueeze(ends, first"),
        ("(offsets, first, last)", "(offsets, first, second)"),
        ("(start, steps)", "(start, last)"),
        ("Less", "LessOrEqual"),
        ("(positions, one)", "(positions, zero)"),
        ("(positions, one)", "(stop, one)"),
        ("shifted, zero", "shifted, one"),
        ("(fill, history)", "(history, fill)"),
        ("Gather(table", "Gather<axis=1>(table"),
    ],
)
def test_what_only_resembles_padding_is_not_proved(old, new):
    assert old in PADDING
    assert obstacles(parse(PADDING.replace(old, new)))
