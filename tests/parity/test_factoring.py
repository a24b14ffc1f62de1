"""A factored head gives PyTorch's scores with fewer multiply-adds, and updates may replace it."""

import onnx
import pytest
import torch
from heads import needs_onnx_runtime
from loopback import wait_until
from programs import serve
from programs import sparch as command
from torch import nn
from whole_models import assert_serves, draw, padded, predict

import sparch

pytestmark = needs_onnx_runtime
ROWS, DIM, LENGTH, HIDDEN = 30, 4, 5, 16
USER = "user", "tags", "history", "age"
LAYER = DIM * HIDDEN


class Ranker(nn.Module):
    def __init__(self, **outputs):
        super().__init__()
        self.outputs = outputs
        self.rows, self.bags = nn.Embedding(ROWS, DIM), nn.EmbeddingBag(ROWS, DIM)
        self.one, self.two, self.four, self.eight = (
            nn.Linear(n * DIM, HIDDEN) for n in (1, 2, 4, 8)
        )
        self.unbiased = nn.Linear(2 * DIM, HIDDEN, bias=False)
        self.norm, self.layer_norm = nn.BatchNorm1d(4 * DIM), nn.LayerNorm(4 * DIM)
        self.gru = nn.GRU(DIM, DIM, batch_first=True)
        for vector in self.norm.running_mean, self.norm.running_var, *self.norm.parameters():
            nn.init.uniform_(vector, 0.5, 2)

    def forward(self, x):
        found = {name: self.bags(x[name]) for name in ("user", "tags", "item", "kinds")}
        found |= {"history": self.rows(x["history"]), "age": x["age"]}
        return {name: function(self, found) for name, function in self.outputs.items()}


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
    "attention": (lambda m, x: m.two(beside_history(x)), 2 * LENGTH * LAYER, LENGTH * LAYER),
    "steps_first": (
        lambda m, x: m.two(torch.cat([*beside_history(x).transpose(0, 1).split(DIM, 2)], 2)).sum(0),
        2 * LENGTH * LAYER,
        2 * LENGTH * LAYER,
    ),
    "flattened_steps": (
        lambda m, x: m.unbiased(beside_history(x).view(-1, 2 * DIM)).view(-1, LENGTH, HIDDEN),
        2 * LENGTH * LAYER,
        LENGTH * LAYER,
    ),
    "recurrent": (lambda m, x: m.gru(x["history"])[1][0] * x["item"], LENGTH * 6 * DIM**2, 0),
    "einsum": (
        lambda m, x: (
            torch.einsum("bld,kd->blk", x["history"], m.one.weight).sum(1)[:, :DIM] * x["item"]
        ),
        LENGTH * LAYER,
        0,
    ),
    "interleaved": (lambda m, x: m.four(torch.stack(mixed(x), 2).flatten(1)), 4 * LAYER, 4 * LAYER),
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
def test_a_head_that_compares_candidates_stays_plain(folder):
    model = Ranker(score=lambda m, x: mlp(m, x).softmax(0))
    report = sparch.export(model, folder, example_inputs=(make(6),), request_only=USER)
    assert report.multiply_adds == (0, 0)
    assert b"candidate_to_request" not in (folder / "head.onnx").read_bytes()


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
    nn.init.normal_(model.four.weight, std=0.2)
    model.outputs = {"score": new}
    sparch.export(model, fresh, factor=not factor or new is regrouped, **options)
    sparch.update_from_module(folder, model, {}, update, head=fresh)
    users, items, whole = draw(make, USER)
    with serve("--model", folder) as server, sparch.Client(server.target) as client:
        command("update", folder, update)
        wait_until(lambda: predict(client, folder, report, users, items).sequence == 1)
        scores = predict(client, folder, report, users, items)["score"]
    torch.testing.assert_close(torch.tensor(scores), model(whole)["score"].detach())
