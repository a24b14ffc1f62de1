"""Gradient steps through a real learner, against FBGEMM's training op."""

import asyncio
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from loopback import wait_until
from programs import serve
from programs import sparch as tool
from torchrec_models import COUNTS, ROWS, batch, table

import sparch

UNIT = 2**-24
RATE = 2**-3
DIMS = {"a": 16, "b": 8, "c": 36}
# Each key's feature and table. Table "a" is shared, and "item" feeds two tables.
KEYS = {
    "user": ("user", "a"),
    "item@a": ("item", "a"),
    "item@b": ("item", "b"),
    "tags": ("tags", "c"),
}
GROUPS = {"wide": ["user", "item@a", "tags"], "deep": ["item@b", "user", "item@a"]}
OWN_GROUPS = {"own": ["tags", "user"]}
# The caller's group is first, though its gradient must be sent last. "user" has a row per request.
OUTPUTS = OWN_GROUPS | GROUPS | {"user": ["user"]}
FIRSTS = torch.tensor([0, *COUNTS[:-1]]).cumsum(0)
OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad"]


def make_batch(seed, dtype=torch.int64):
    """The last rows stay untouched."""
    features = batch(ids=torch.arange(ROWS - 5, dtype=dtype), seed=seed).to_dict()
    gradients = {
        name: torch.randn(
            len(COUNTS) if name == "user" else sum(COUNTS), sum(DIMS[KEYS[k][1]] for k in keys)
        )
        for name, keys in OUTPUTS.items()
    }
    return features, gradients


def backward(pooled, gradients):
    outputs = [torch.cat([pooled[key] for key in OUTPUTS[name]], 1) for name in gradients]
    outputs[-1] = outputs[-1][FIRSTS]
    torch.autograd.backward(outputs, list(gradients.values()))


class Fbgemm:
    """It also keeps how far two fp32 implementations can be apart after the same steps."""

    def __init__(self, folder, optimizer, kind, epsilon=None):
        self.optimizer, self.weighted, self.epsilon = optimizer, kind == "weighted", epsilon or 1e-8
        self.pooling = "MEAN" if kind == "MEAN" else "SUM"
        configs = [
            table(name, [f for f, t in KEYS.values() if t == name], dim, self.pooling)
            for name, dim in DIMS.items()
        ]
        module = torchrec.EmbeddingBagCollection(configs, self.weighted)
        options = {"request_only": ["user"], "groups": GROUPS, "optimizer": optimizer}
        sparch.export(module, folder, mutable=True, **options)
        self.op = SplitTableBatchedEmbeddingBagsCodegen(
            [(ROWS, dim, EmbeddingLocation.HOST, ComputeDevice.CPU) for dim in DIMS.values()],
            feature_table_map=[list(DIMS).index(name) for _, name in KEYS.values()],
            optimizer=EmbOptimType[f"EXACT_{optimizer.upper()}"],
            learning_rate=RATE,
            eps=self.epsilon,
            pooling_mode=PoolingMode[self.pooling],
            stochastic_rounding=False,
        )
        for name, weights in self.weights().items():
            weights.copy_(module.embedding_bags[name].weight.data)
        self.weight_bounds, self.state_bounds = dict.fromkeys(DIMS, 0), dict.fromkeys(DIMS, 0)

    def weights(self):
        return dict(zip(DIMS, self.op.split_embedding_weights(), strict=True))

    def states(self):
        states = [] if self.optimizer == "sgd" else self.op.split_optimizer_states()
        return {name: parts[0].view(ROWS, -1) for name, parts in zip(DIMS, states, strict=False)}

    def step(self, features, gradients):
        inputs = [features[feature] for feature, _ in KEYS.values()]
        ids, lengths = (
            torch.cat([x.values() for x in inputs]),
            torch.cat([x.lengths() for x in inputs]),
        )
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(ids.dtype)
        weights = torch.cat([x.weights() for x in inputs]) if self.weighted else None
        pooled = self.op(ids, offsets, weights).split([DIMS[t] for _, t in KEYS.values()], 1)
        backward(dict(zip(KEYS, pooled, strict=True)), gradients)

        exact = self.row_sums(features, gradients, lambda term: term)
        sizes = self.row_sums(features, gradients, torch.abs)
        terms = self.row_sums(features, gradients, torch.ones_like)
        for name in DIMS:
            # In any order, a term is rounded by its weight, twice for a mean, and by each addition.
            self.add_rounding(name, exact[name], (terms[name] + 2) * UNIT * sizes[name])

    def row_sums(self, features, gradients, measure):
        """In float64: over the terms of each row's gradient, the sum of their `measure`."""
        tables = {
            name: torch.zeros(ROWS, dim, dtype=torch.float64, requires_grad=True)
            for name, dim in DIMS.items()
        }
        pooled = {}
        for key, (feature, name) in KEYS.items():
            bags = features[feature]
            bag = torch.repeat_interleave(bags.lengths())
            factors = (bags.weights() if self.weighted else torch.ones(len(bag))).double()
            factors /= bags.lengths()[bag] if self.pooling == "MEAN" else 1
            rows = tables[name][bags.values()] * measure(factors)[:, None]
            pooled[key] = rows.new_zeros(sum(COUNTS), DIMS[name]).index_add(0, bag, rows)
        backward(pooled, {name: measure(values.double()) for name, values in gradients.items()})
        return {name: rows.grad for name, rows in tables.items()}

    def add_rounding(self, name, gradient, error):
        """Each side's gradient is within `error` of the exact one, so the bounds count it twice."""
        size, touched = gradient.abs() + error, error > 0
        low = high = RATE
        if self.optimizer != "sgd":
            state, squares = self.states()[name].double(), 2 * size * error
            roundings = 2  # the square and the addition
            if self.optimizer == "rowwise_adagrad":
                squares, roundings = squares.mean(1, keepdim=True), DIMS[name] + 3
            self.state_bounds[name] += 2 * (squares + (squares > 0) * roundings * UNIT * state)
            low, high = (
                RATE / ((state + sign * self.state_bounds[name]).clamp(0).sqrt() + self.epsilon)
                for sign in (1, -1)
            )
        # The root, epsilon and its addition, the division and the product; then the subtraction.
        own = high * (error + 5 * UNIT * size) + UNIT * self.weights()[name].abs()
        self.weight_bounds[name] += touched * (2 * own + (high - low) * size)

    def check(self, folder):
        parts = [
            ("weights", self.weights(), self.weight_bounds),
            ("state", self.states(), self.state_bounds),
        ]
        for part, tables, bounds in parts:
            for name, expected in tables.items():
                difference = (rows_of(folder, name, part).double() - expected).abs()
                assert (difference <= bounds[name]).all(), (part, name, difference.max())
                # Adagrad's bound is wide where a first gradient cancels, which must stay rare.
                assert bounds[name].quantile(0.99) < 1e-3 * expected.abs().median()


def rows_of(folder, name, part="weights"):
    lines = tool("rows", folder, "--table", name, "--part", part, *range(ROWS)).splitlines()
    return torch.tensor([json.loads(line)[part] for line in lines], dtype=torch.float32)


def arguments(features, gradients, weighted=False):
    def jagged(name, rows):
        ids, weights = features[name].to_dense(), features[name].to_dense_weights()
        return sparch.Jagged(
            torch.cat([ids[row] for row in rows]),
            features[name].lengths()[rows],
            torch.cat([weights[row] for row in rows]) if weighted else None,
        )

    return {
        "model": "model",
        "request": {"user": jagged("user", FIRSTS)},
        "candidates": {name: jagged(name, torch.arange(sum(COUNTS))) for name in ("item", "tags")},
        "counts": COUNTS,
        "groups": OWN_GROUPS,
        "gradients": gradients,
        "learning_rate": RATE,
    }


@contextlib.contextmanager
def learner(folder, *flags, **options):
    with (
        serve("--model", folder, "--learner", *flags) as server,
        sparch.Client(server.target, **options) as client,
    ):
        yield client


def take_steps(client, fbgemm, sequences, dtype=torch.int64, **options):
    for sequence in sequences:
        features, gradients = make_batch(sequence, dtype)
        fbgemm.step(features, gradients)
        step = client.learn(**arguments(features, gradients, fbgemm.weighted), **options)
        rows = {(t, i) for f, t in KEYS.values() for i in features[f].values().tolist()}
        assert (step.sequence, step.rows) == (sequence, len(rows))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("kind", ["SUM", "MEAN", "weighted"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_steps_match_fbgemm_in_weights_and_state(optimizer, kind, dtype, folder):
    fbgemm = Fbgemm(folder, optimizer, kind)
    with learner(folder) as client:
        take_steps(client, fbgemm, range(1, 7), dtype)
    fbgemm.check(folder)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_restart_and_a_snapshot_lose_nothing(optimizer, folder):
    fbgemm = Fbgemm(folder, optimizer, "SUM", epsilon=0.25)
    for sequences in ([1, 2, 3], [4, 5]):
        with learner(folder) as client:
            take_steps(client, fbgemm, sequences, epsilon=0.25)
    fbgemm.check(folder)

    snapshot = folder.parent / "next/model"
    snapshot.parent.mkdir()
    tool("snapshot", folder, snapshot)
    with learner(snapshot) as client:
        take_steps(client, fbgemm, [1, 2], epsilon=0.25)
    fbgemm.check(snapshot)


def test_a_replica_serves_what_was_learnt(folder):
    fbgemm = Fbgemm(folder, "adagrad", "SUM")
    with serve("--model", folder) as replica, sparch.Client(replica.target) as reader:

        def read():
            return reader.predict("model", None, {"tags": range(ROWS)}, outputs=["tags"])

        assert read().sequence == 0
        with pytest.raises(sparch.Error, match="--learner"):
            reader.learn(**arguments(*make_batch(0)))
        with learner(folder) as client:
            take_steps(client, fbgemm, [1, 2, 3])
        wait_until(lambda: read().sequence == 3)
        assert read()["tags"].tolist() == rows_of(folder, "c").tolist()
    fbgemm.check(folder)


def test_the_admin_token_goes_with_a_step(folder):
    Fbgemm(folder, "sgd", "SUM")
    token, call = folder.with_name("token"), arguments(*make_batch(0))
    token.write_text("a-token-for-this-test\n")

    async def learn(target):
        async with sparch.AsyncClient(target, admin_token=token.read_text()) as client:
            return await client.learn(**call)

    with serve("--model", folder, "--learner", "--admin-token-file", token) as server:
        with sparch.Client(server.target) as client, pytest.raises(sparch.Error, match="token"):
            client.learn(**call)
        with sparch.Client(server.target, admin_token=token.read_text()) as client:
            assert client.learn(**call).sequence == 1
        assert asyncio.run(learn(server.target)).sequence == 2


def test_wrong_gradients_publish_nothing(folder):
    Fbgemm(folder, "sgd", "SUM")
    features, gradients = make_batch(0)
    wrong = {
        "at least one": {},
        "'own' has no gradient": {"wide": gradients["wide"]},
        "'wide' has no gradient": gradients | {"wide": None},
        "the outputs have": gradients | {"user": gradients["user"][:1]},
        "not finite": gradients | {"deep": gradients["deep"] / 0},
    }
    with learner(folder) as client:
        for cause, given in wrong.items():
            with pytest.raises(sparch.InvalidRequest, match=cause):
                client.learn(**arguments(features, given))
        assert client.learn(**arguments(features, gradients)).sequence == 1


def test_a_step_is_sent_once_to_one_server():
    calls, call = [], arguments(*make_batch(0))

    def fail(request, context):
        calls.append(request)
        context.abort(grpc.StatusCode.UNAVAILABLE, "stopping")

    methods = {"Learn": grpc.unary_unary_rpc_method_handler(fail)}
    handler = grpc.method_handlers_generic_handler("sparch.v1.Admin", methods)
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        with sparch.Client(target) as client, pytest.raises(sparch.Unavailable, match="stopping"):
            client.learn(**call)
        with pytest.raises(ValueError, match="learner alone"):
            sparch.Client([target, target]).learn(**call)
    finally:
        server.stop(None).wait()
    assert len(calls) == 1
