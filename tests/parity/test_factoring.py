"""A factored head gives PyTorch's scores with fewer multiply-adds, and updates may replace it."""

import numpy as np
import onnx
import pytest
import torch
from heads import needs_onnx_runtime
from loopback import wait_until
from programs import serve
from programs import sparch as command
from torch import nn
from torchrec.modules.crossnet import LowRankCrossNet, VectorCrossNet
from whole_models import (
    COUNTS,
    KEY,
    assert_scores,
    assert_serves,
    catalog_of,
    draw,
    one_trace,
    padded,
    predict,
)

import sparch
from sparch._export.head import graph
from sparch._export.rules import read_config

pytestmark = needs_onnx_runtime
ROWS, DIM, LENGTH, HIDDEN = 30, 4, 5, 16
USER = "user", "tags", "history", "age"
LAYER = DIM * HIDDEN


class Ranker(nn.Module):
    """Its outputs are those of some functions, each of which has layers of its own."""

    def __init__(self, **outputs):
        super().__init__()
        self.outputs = outputs
        self.rows, self.bags = nn.Embedding(ROWS, DIM), nn.EmbeddingBag(ROWS, DIM)
        self.layers = nn.ModuleDict({name: Layers() for name in outputs})

    def forward(self, x):
        found = {name: self.bags(x[name]) for name in ("user", "tags", "item", "kinds")}
        found |= {"history": self.rows(x["history"]), "age": x["age"]}
        return {name: function(self.layers[name], found) for name, function in self.outputs.items()}


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.two, self.four, self.eight = (
            nn.Linear(n * DIM, HIDDEN) for n in (1, 2, 4, 8)
        )
        self.unbiased = nn.Linear(2 * DIM, HIDDEN, bias=False)
        self.norm, self.layer_norm = nn.BatchNorm1d(4 * DIM), nn.LayerNorm(4 * DIM)
        self.gru = nn.GRU(DIM, DIM, batch_first=True)
        for vector in self.norm.running_mean, self.norm.running_var, *self.norm.parameters():
            nn.init.uniform_(vector, 0.5, 2)


def make(rows):
    bags = {name: torch.randint(ROWS, (rows, 2)) for name in ("user", "tags", "item", "kinds")}
    return bags | {"history": padded(rows, LENGTH, ROWS), "age": torch.rand(rows, DIM)}


def mixed(x):
    return [x["user"], x["item"], x["tags"], x["kinds"]]


def mlp(m, x):
    return m.four(torch.cat(mixed(x), 1)).tanh()


def beside_history(x):
    return torch.cat([x["item"][:, None].expand_as(x["history"]), x["history"]], 2)


# Each has its multiply-adds for a candidate, before and after.
CASES = {
    "joined": (mlp, 4 * LAYER, 2 * LAYER),
    "stacked_and_normalised": (
        lambda m, x: m.four(m.norm(torch.stack(mixed(x), 1).flatten(1))),
        4 * LAYER,
        2 * LAYER,
    ),
    "dense": (lambda m, x: m.unbiased(torch.cat([x["age"], x["item"]], 1)), 2 * LAYER, LAYER),
    "towers": (lambda m, x: m.one(x["user"]).relu() * m.one(x["item"]), 2 * LAYER, LAYER),
    "user_alone": (lambda m, x: m.one(x["tags"]), LAYER, 0),
    "attention": (lambda m, x: m.two(beside_history(x)), 2 * LENGTH * LAYER, LAYER),
    "steps_first": (
        lambda m, x: m.two(torch.cat([*beside_history(x).transpose(0, 1).split(DIM, 2)], 2)).sum(0),
        2 * LENGTH * LAYER,
        LAYER,
    ),
    "flattened_steps": (
        lambda m, x: m.unbiased(beside_history(x).view(-1, 2 * DIM)).view(-1, LENGTH, HIDDEN),
        2 * LENGTH * LAYER,
        LAYER,
    ),
    "recurrent": (lambda m, x: m.gru(x["history"])[1][0] * x["item"], LENGTH * 6 * DIM**2, 0),
    "einsum": (
        lambda m, x: (
            torch.einsum("bld,kd->blk", x["history"], m.one.weight).sum(1)[:, :DIM] * x["item"]
        ),
        LENGTH * LAYER,
        0,
    ),
    "interleaved": (lambda m, x: m.four(torch.stack(mixed(x), 2).flatten(1)), 4 * LAYER, 2 * LAYER),
    "layer_norm": (lambda m, x: m.four(m.layer_norm(torch.cat(mixed(x), 1))), 4 * LAYER, 4 * LAYER),
}


def test_each_idiom_saves_the_requests_share(folder):
    model = Ranker(**{name: function for name, (function, _, _) in CASES.items()})
    report = assert_serves(model, folder, make, USER)
    before, after = (sum(case[column] for case in CASES.values()) for column in (1, 2))
    assert report.multiply_adds == (before, after)
    assert f"{after:,} multiply-adds for each candidate, and took {before:,}" in str(report)
    command("verify", folder)


def test_a_shared_layer_is_stored_once(folder):
    def twice(m, x):
        return sum(m.two(torch.cat([x["user"], x[name]], 1)).relu() for name in ("item", "kinds"))

    assert_serves(Ranker(score=twice), folder, make, USER)
    head = onnx.load(folder / "head.onnx")
    assert [[*each.dims] for each in head.graph.initializer].count([DIM, HIDDEN]) == 2
    assert "sparch.cheap_requests" in [entry.key for entry in head.metadata_props]


@pytest.mark.filterwarnings("ignore:a server will not run the head in slices")
def test_a_head_that_compares_candidates_stays_plain_and_right(folder):
    model = Wide(lambda m, x: joined(m, x).softmax(0))
    users, items, whole = draw(make_wide, USER)
    report = export_wide(model, folder, items, ITEM)
    assert report.multiply_adds == (0, 0)
    assert not (folder / "items.onnx").exists()
    assert b"candidate_to_request" not in (folder / "head.onnx").read_bytes()
    with serve("--model", folder) as server, sparch.Client(server.target) as client:
        reply = predict(client, folder, report, users, items | KEYS)
    requests = zip(*(rows.split(COUNTS) for rows in whole.values()), strict=True)
    expected = [model(dict(zip(whole, rows, strict=True))) for rows in requests]
    assert_scores(reply, torch.cat(expected).detach())


def regrouped(m, x):
    """Its plain form reads the same group as `mlp`, but its factored form reads others."""
    others = x["tags"].sin(), x["tags"].cos()
    return m.eight(torch.cat([x["user"], x["item"].sin(), *mixed(x), *others], 1))


@pytest.mark.parametrize(("factor", "new"), [(False, mlp), (True, mlp), (True, regrouped)])
def test_an_update_brings_another_kind_of_head(folder, factor, new):
    model, fresh, update = Ranker(score=mlp), folder.with_name("fresh"), folder.with_name("update")
    options = {"example_inputs": (make(6),), "request_only": USER, "mutable": True}
    report = sparch.export(model, folder, factor=factor, **options)
    assert report.multiply_adds == (4 * LAYER, (2 if factor else 4) * LAYER)
    nn.init.normal_(model.layers.score.four.weight, std=0.2)
    model.outputs = {"score": new}
    sparch.export(model, fresh, factor=not factor or new is regrouped, **options)
    sparch.update_from_module(folder, model, {}, update, head=fresh)
    users, items, whole = draw(make, USER)
    with serve("--model", folder) as server, sparch.Client(server.target) as client:
        command("update", folder, update)
        wait_until(lambda: predict(client, folder, report, users, items).sequence == 1)
        scores = predict(client, folder, report, users, items)["score"]
    torch.testing.assert_close(torch.tensor(scores), model(whole)["score"].detach())


# The models below are wide enough for an item graph to pay. Their catalog has ITEM.
WIDTH, OUT, RANK, FIELDS = 64, 32, 8, 4
FIELD, PRODUCT = WIDTH // FIELDS, WIDTH * OUT
ITEM, KEYS = ("item", "kinds", "raw"), {KEY: torch.arange(sum(COUNTS))}


class Wide(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.rows, self.bags = nn.Embedding(ROWS, WIDTH), nn.EmbeddingBag(ROWS, WIDTH)
        self.over = nn.ModuleList(nn.Linear(n * WIDTH, OUT) for n in range(1, 6))
        self.user_tower, self.last = nn.Linear(2 * WIDTH, OUT), nn.Linear(OUT, 1)
        self.pairs = nn.Linear(2 * FIELDS * (4 * FIELDS - 1), OUT)
        self.vector, self.low_rank = (
            VectorCrossNet(4 * WIDTH, 2),
            LowRankCrossNet(4 * WIDTH, 2, RANK),
        )
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        for bias in *self.vector.bias, *self.low_rank.bias:
            nn.init.normal_(bias, std=0.3)

    def layer(self, *parts):
        x = torch.cat(parts, -1)
        return self.over[x.shape[-1] // WIDTH - 1](x)

    def forward(self, x):
        found = {name: self.bags(x[name]) for name in ("user", "tags", "item", "kinds")}
        return self.body(self, x | found | {"history": self.rows(x["history"])})


def make_wide(rows):
    more = {"live": torch.rand(rows, WIDTH), "raw": torch.randint(2**40, (rows,))}
    return make(rows) | more | {"age": torch.rand(rows, WIDTH)}


def export_wide(model, folder, items, columns, request_only=USER, **options):
    catalog = catalog_of({name: items[name] for name in columns}, sum(COUNTS))
    options |= {"example_inputs": (make_wide(6),), "request_only": request_only}
    return sparch.export(model, folder, catalog=catalog, **options)


def joined(m, x):
    return m.layer(*mixed(x)).relu()


def fields(x):
    return torch.stack(mixed(x), 1).view(-1, 4 * FIELDS, FIELD)


def factorization_machine(_, x):
    return (fields(x).sum(1) ** 2 - (fields(x) ** 2).sum(1)).sum(1) / 8 + fields(x).mean((1, 2))


def dot_interaction(m, x):
    rows, columns = torch.triu_indices(4 * FIELDS, 4 * FIELDS, 1)
    return m.pairs(torch.bmm(fields(x), fields(x).transpose(1, 2))[:, rows, columns])


def din(m, x):
    keys, query = x["history"], x["item"][:, None].expand_as(x["history"])
    weights = m.last(m.layer(query, keys, query - keys, query * keys).relu())
    return (weights.softmax(1) * keys).sum(1)


def attend(m, x):
    return m.attention(x["item"][:, None], x["history"], x["history"], need_weights=False)[0][:, 0]


def cancelling(m, x):
    """Each term is so large that a product of it alone would lose the difference."""
    return m.layer((x["age"] + 2**20) - (x["item"].round() + 2**20), x["kinds"])


SIDE, PAIRS, ATTENDING = 2 * FIELDS, FIELDS * (2 * FIELDS - 1), 2 * LENGTH * WIDTH
BLOCK = SIDE * SIDE * FIELD
CROSS = 4 * WIDTH * RANK
DIN = LENGTH * (PRODUCT + OUT + WIDTH)
# Each has a candidate's multiply-adds plain, factored and by id, and the item graph's widths.
WIDE_CASES = {
    "joined": (joined, (4 * PRODUCT, 2 * PRODUCT, 0), [OUT]),
    "three_sides": (
        lambda m, x: m.layer(*mixed(x), x["live"]),
        (5 * PRODUCT, 3 * PRODUCT, PRODUCT),
        [OUT],
    ),
    "towers": (
        lambda m, x: (
            m.user_tower(torch.cat([x["user"], x["tags"]], 1))
            * m.layer(x["item"], x["kinds"]).relu()
        ).sum(1),
        (4 * PRODUCT + OUT, 2 * PRODUCT + OUT, OUT),
        [OUT],
    ),
    "hashed_id": (
        lambda m, x: m.layer(x["user"], m.rows(x["raw"] % ROWS)),
        (2 * PRODUCT, PRODUCT, 0),
        [OUT],
    ),
    "crossed_id": (
        lambda m, x: m.layer(x["item"], m.rows((x["raw"] + (x["live"][:, 0] * 9).long()) % ROWS)),
        (2 * PRODUCT, 2 * PRODUCT, PRODUCT),
        [OUT],
    ),
    "factorization_machine": (factorization_machine, (0, 0, 0), [FIELD, FIELD, 1]),
    "dot_interaction": (
        dot_interaction,
        (
            4 * BLOCK + (SIDE * SIDE + 2 * PAIRS) * OUT,
            2 * BLOCK + (SIDE * SIDE + PAIRS) * OUT,
            BLOCK + SIDE * SIDE * OUT,
        ),
        [OUT],
    ),
    "cross": (
        lambda m, x: m.layer(m.vector(torch.cat(mixed(x), 1))),
        (4 * PRODUCT + 16 * WIDTH, 2 * PRODUCT + 4 * WIDTH, 0),
        [OUT, 1, 1],
    ),
    "low_rank_cross": (
        lambda m, x: m.low_rank(torch.cat(mixed(x), 1)),
        (4 * CROSS, 7 * CROSS // 2 + 8 * WIDTH, 3 * CROSS + 8 * WIDTH),
        [RANK],
    ),
    "din": (din, (DIN + 3 * LENGTH * PRODUCT, DIN + PRODUCT, DIN), [OUT]),
    "attention": (
        attend,
        ((2 + 2 * LENGTH) * WIDTH**2 + ATTENDING, 2 * WIDTH**2 + ATTENDING, WIDTH**2 + ATTENDING),
        [WIDTH],
    ),
    "cancelling": (cancelling, (2 * PRODUCT, 2 * PRODUCT, PRODUCT), [WIDTH, OUT]),
}


def kept_widths(folder):
    if not (folder / "items.onnx").exists():
        return []
    outputs = onnx.load(folder / "items.onnx").graph.output
    return sorted((each.type.tensor_type.shape.dim[1].dim_value for each in outputs), reverse=True)


def assert_ranks_by_id(model, folder, report, users, items, whole):
    """The last request is also sent alone, because a head then broadcasts its rows."""
    with (
        serve("--model", folder, metrics="127.0.0.1:0") as server,
        sparch.Client(server.target) as client,
    ):
        together = predict(client, folder, report, users, items | KEYS)
        user = {name: rows[-1:] for name, rows in users.items()}
        last = {name: rows[-COUNTS[-1] :] for name, rows in (items | KEYS).items()}
        alone = predict(client, folder, report, user, last, COUNTS[-1:])
        hits = server.metrics()['sparch_item_cache_lookups_total{model="model",outcome="hit"}']
    assert hits == sum(COUNTS) + COUNTS[-1]
    expected = model.eval()(whole).detach()
    assert_scores(together, expected)
    assert_scores(alone, expected[-COUNTS[-1] :])


@pytest.mark.parametrize("case", WIDE_CASES)
def test_each_idiom_keeps_the_items_share(folder, case):
    body, multiply_adds, widths = WIDE_CASES[case]
    model, (users, items, whole) = Wide(body), draw(make_wide, USER)
    report = export_wide(model, folder, items, ITEM)
    assert (*report.multiply_adds, report.multiply_adds_by_id) == multiply_adds
    assert kept_widths(folder) == widths
    _, sent, by_id = multiply_adds
    for file, own in ("head.onnx", by_id), ("items.onnx", sent - by_id):
        stated = {entry.key: entry.value for entry in onnx.load(folder / file).metadata_props}
        assert stated["sparch.multiply_adds"] == str(own)
    assert_ranks_by_id(model, folder, report, users, items, whole)


def test_each_side_comes_as_one_group_and_only_a_catalog_brings_an_item_graph(folder):
    model, (_, items, _) = Wide(joined), draw(make_wide, USER)
    with one_trace():
        export_wide(model, folder, items, ITEM)
        export_wide(model, plain := folder.with_name("plain"), items, ITEM, factor=False)
        options = {"example_inputs": (make_wide(6),), "request_only": USER}
        sparch.export(model, without := folder.with_name("without"), **options)
    assert kept_widths(plain) == kept_widths(without) == []
    groups = {group.name: [*group.keys] for group in read_config(folder / "model.pbtxt")[0].groups}
    for file, keys in ("head.onnx", ["user", "tags"]), ("items.onnx", ["item", "kinds"]):
        own = onnx.load(folder / file).graph
        assert "Concat" not in [node.op_type for node in own.node]
        taken = [groups[name] for name in graph.input_names(own) if name in groups]
        assert taken == [[f"{key}@bags" for key in keys]]


def test_a_model_without_request_only_features_gets_an_item_graph(folder):
    model, (users, items, whole) = Wide(joined), draw(make_wide, ())
    report = export_wide(model, folder, items, ITEM, request_only=())
    assert (*report.multiply_adds, report.multiply_adds_by_id) == (
        4 * PRODUCT,
        4 * PRODUCT,
        2 * PRODUCT,
    )
    assert b"candidate_to_request" not in (folder / "head.onnx").read_bytes()
    assert_ranks_by_id(model, folder, report, users, items, whole)


def test_a_wide_value_that_saves_little_is_not_kept(folder):
    def body(m, x):
        return (x["item"].repeat(1, 4).tanh() * x["user"].repeat(1, 4)).sum(1) + m.last(
            joined(m, x)
        )[:, 0]

    export_wide(Wide(body), folder, draw(make_wide, USER)[1], ITEM)
    assert OUT <= max(kept_widths(folder)) <= WIDTH


def test_a_lone_requests_history_is_not_repeated(folder):
    export_wide(Wide(din), folder, draw(make_wide, USER)[1], ITEM)
    head = onnx.load(folder / "head.onnx")
    repeats = [node.output[0] for node in head.graph.node if node.op_type == "Gather"]
    head.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, repeats))
    session = graph.load(head)
    for mapping, rows in ([0] * 7, 1), ([0] * 3 + [1] * 4, 7):
        feeds = {graph.MAPPING: np.array(mapping)}
        for port in session.get_inputs():
            count = mapping[-1] + 1 if len(port.shape) == 3 else len(mapping)
            feeds.setdefault(port.name, np.ones((count, *port.shape[1:]), np.float32))
        assert {len(values) for values in session.run(repeats, feeds)} == {rows}


def test_the_check_runs_the_item_graph(folder, monkeypatch):
    def spoil(item_graph):
        weights = item_graph.initializer[0]
        weights.CopyFrom(
            onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weights), weights.name)
        )

    monkeypatch.setattr(graph, "drop_final_copies", spoil)
    with pytest.raises(sparch.ExportError, match="disagree on 'score'"):
        export_wide(Wide(joined), folder, draw(make_wide, USER)[1], ITEM)


def test_an_update_brings_an_item_graph_whose_groups_the_model_lacks(folder):
    model, fresh, update = Wide(joined), folder.with_name("fresh"), folder.with_name("update")
    users, items, whole = draw(make_wide, USER)
    with one_trace():
        report = export_wide(model, folder, items, ITEM, factor=False, mutable=True)
        export_wide(model, fresh, items, ITEM, mutable=True)
    assert kept_widths(fresh) == [OUT]
    sparch.update_from_module(folder, model, {}, update, head=fresh)
    command("update", folder, update)
    with serve("--model", folder) as server, sparch.Client(server.target) as client:
        reply = predict(client, folder, report, users, items | KEYS)
    assert reply.sequence == 1
    assert_scores(reply, model(whole).detach())
