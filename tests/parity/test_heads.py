"""Whole models, exported with a head, against PyTorch's own scores."""

import onnx
import pytest
import torch
from heads import needs_onnx_runtime
from programs import serve, sparch
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    KeyedTensor,
)
from torchrec.models.dlrm import DLRM, DLRM_DCN
from torchrec.modules.crossnet import CrossNet, LowRankMixtureCrossNet, VectorCrossNet
from torchrec.modules.deepfm import DeepFM, FactorizationMachine
from whole_models import assert_factoring_agrees, one_trace

import sparch as package

ROWS, DIM = 50, 8
pytestmark = needs_onnx_runtime


def bags(*features):
    return EmbeddingBagCollection(
        [EmbeddingBagConfig(ROWS, DIM, f"t_{name}", feature_names=[name]) for name in features]
    )


def random_bags(count, longest):
    return [torch.randint(ROWS, (int(n),)).tolist() for n in torch.randint(longest + 1, (count,))]


def repeat(rows, counts):
    return [row for row, count in zip(rows, counts, strict=True) for _ in range(count)]


def jagged(features):
    rows = [bag for each in features.values() for bag in each]
    ids = torch.tensor([id_ for bag in rows for id_ in bag], dtype=torch.int64)
    return KeyedJaggedTensor.from_lengths_sync(list(features), ids, torch.tensor([*map(len, rows)]))


def assert_same(reply, name, expected):
    torch.testing.assert_close(torch.tensor(reply[name]), expected.detach())


def graph_of(folder):
    return onnx.load(folder / "head.onnx").graph


def export_every_way(model, folder, users, items, counts, **options):
    """Exports the model as usual, and checks on the side that factoring changes no score."""
    with one_trace():
        package.export(model, folder, **options)
        assert_factoring_agrees(model, folder, users, items, counts, **options)


def is_proved(folder):
    metadata = {each.key: each.value for each in onnx.load(folder / "head.onnx").metadata_props}
    return metadata.get("sparch.independent_rows") == "true"


@pytest.mark.parametrize("kind", [DLRM, DLRM_DCN])
def test_torchrecs_own_models(folder, kind):
    # "cat_1" is also what PyTorch calls a value inside the graph.
    cross = {"dcn_num_layers": 2, "dcn_low_rank_dim": 4} if kind is DLRM_DCN else {}
    model = kind(bags("user", "cat_1", "item"), 5, [16, DIM], [16, 1], **cross)
    example = torch.randn(1, 5), jagged({name: [[1]] for name in ("user", "cat_1", "item")})
    items = {"cat_1": random_bags(9, 3), "item": random_bags(9, 1)}
    sent = {"user": random_bags(2, 9)}, items | {"dense_features": package.Dense(torch.randn(9, 5))}
    export_every_way(model, folder, *sent, [4, 5], example_inputs=example, request_only=["user"])
    assert [value.name for value in graph_of(folder.with_name("plain")).input] == [
        "dense_features",
        "head.0",
    ]
    assert folder.with_name("all").joinpath("items.onnx").exists()
    assert "score" in sparch("verify", folder)
    sparch("quantize", folder, folder.with_name("small"))
    assert is_proved(folder)
    assert is_proved(folder.with_name("small"))
    sparch("verify", folder.with_name("small"))

    with serve("--model", folder) as server, package.Client(server.target) as client:
        for counts in ([1], [3, 0, 1500, 2]):
            users, total = random_bags(len(counts), 9), sum(counts)
            items = {"cat_1": random_bags(total, 3), "item": random_bags(total, 1)}
            dense = torch.randn(total, 5)
            reply = client.predict(
                "model",
                {"user": users},
                items | {"dense_features": package.Dense(dense)},
                counts=counts,
            )
            assert list(reply) == ["score"]
            assert_same(
                reply, "score", model(dense, jagged({"user": repeat(users, counts)} | items))
            )


class Din(nn.Module):
    """Each candidate attends over its user's history."""

    def __init__(self, pad):
        super().__init__()
        self.sequences = EmbeddingCollection(
            [EmbeddingConfig(ROWS, DIM, "goods", feature_names=["history", "item"])]
        )
        self.profile, self.pad = bags("tags"), pad
        self.attention = nn.Sequential(nn.Linear(3 * DIM, 8), nn.Sigmoid(), nn.Linear(8, 1))
        self.top = nn.Sequential(
            nn.Linear(3 * DIM + 1, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.PReLU(), nn.Linear(8, 1)
        )

    def forward(self, features, age):
        rows = self.sequences(features)
        history, item = self.pad(rows["history"]), rows["item"].to_padded_dense(1)
        target = item.expand_as(history)
        weights = self.attention(torch.cat([history, target, history * target], 2))
        real = torch.arange(history.shape[1]) < features["history"].lengths()[:, None]
        interest = (weights.masked_fill(~real[..., None], -1e9).softmax(1) * history).sum(1)
        joined = torch.cat([interest, item[:, 0], self.profile(features).values(), age[:, None]], 1)
        return {"click": self.top(joined).sigmoid().squeeze(1), "interest": interest}


def edit_and_pad(rows):
    rows.values().neg_()
    return rows.to_padded_dense(6)


@pytest.mark.parametrize(
    ("pad", "proved"),
    [
        (lambda rows: rows.to_padded_dense(6), True),
        # The longest history of the run is the length of all.
        (lambda rows: rows.to_padded_dense(), False),
        (lambda rows: torch.ops.fbgemm.jagged_2d_to_dense(rows.values(), rows.offsets(), 6), True),
        (lambda r: torch.ops.fbgemm.jagged_2d_to_dense(r.values().neg_(), r.offsets(), 6), False),
        (edit_and_pad, False),
    ],
)
@pytest.mark.filterwarnings("ignore:a server will not run the head in slices")
def test_attention_over_a_request_only_history(folder, pad, proved):
    model = Din(pad)
    example = {
        "features": jagged({"history": [[1, 2], [3]], "item": [[4], [5]], "tags": [[], [6]]}),
        "age": torch.rand(2),
    }
    counts = [4, 1, 0, 30]
    users = {"history": [[7, 8, 9], [], [1], list(range(10))], "tags": random_bags(4, 3)}
    items, age = {"item": [[i] for i in range(35)]}, torch.rand(4)
    options = {"example_inputs": example, "request_only": ["history", "tags", "age"]}
    export_every_way(model, folder, users | {"age": package.Dense(age)}, items, counts, **options)
    assert model.training
    assert is_proved(folder) == folder.with_name("all").joinpath("items.onnx").exists() == proved
    assert "candidate_to_request" in [value.name for value in graph_of(folder).input]
    with serve("--model", folder) as server, package.Client(server.target) as client:
        reply = client.predict("model", users | {"age": package.Dense(age)}, items, counts=counts)
    repeated = jagged({name: repeat(rows, counts) for name, rows in users.items()} | items)
    for name, expected in model.eval()(
        repeated, age.repeat_interleave(torch.tensor(counts))
    ).items():
        assert_same(reply, name, expected)


def test_an_edit_that_pytorch_does_not_count_is_refused(folder):
    def pad(rows):
        rows.values().data.mul_(2)
        return torch.ops.fbgemm.jagged_2d_to_dense(rows.values(), rows.offsets(), 6)

    features = jagged({"history": [[1, 2], [3]], "item": [[4], [5]], "tags": [[], [6]]})
    example = {"features": features, "age": torch.rand(2)}
    with pytest.raises(package.ExportError, match=r"through \.data"):
        package.export(Din(pad), folder, example_inputs=example, request_only=["history"])


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items, self.tower = (
            bags("a", "b"),
            bags("a2", "c"),
            nn.Linear(2 * DIM, 2 * DIM),
        )

    def forward(self, user, item, candidate_to_request):
        tower = self.tower(self.users(user).values())
        (items,) = KeyedTensor.regroup([self.items(item)], [["c", "a2"]])
        return (tower[candidate_to_request] * items).sum(1), tower


def test_a_user_tower_runs_once(folder):
    model, user, item = (
        TwoTowers(),
        {name: random_bags(2, 4) for name in "ab"},
        {name: random_bags(5, 2) for name in ("a2", "c")},
    )
    example = jagged(user), jagged(item), torch.tensor([0, 0, 1, 1, 1])
    options = {"example_inputs": example, "request_only": ["a", "b"], "mutable": True}
    export_every_way(model, folder, user, item, [2, 3], **options)
    assert is_proved(folder)
    update = package.update_from_module(folder, model, {}, folder.with_name("update"), head=folder)
    assert b"sparch.independent_rows" in update.path.read_bytes()
    with serve("--model", folder) as server, package.Client(server.target) as client:
        reply = client.predict("model", user, item, counts=[2, 3])
    assert reply["score_1"].shape == (2, 2 * DIM)
    for name, expected in zip(reply, model(*example), strict=True):
        assert_same(reply, name, expected)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.recent, self.tags = nn.Embedding(ROWS, DIM), nn.EmbeddingBag(ROWS, DIM)
        self.positions = nn.Embedding(3, DIM)

    def forward(self, recent, tags):
        placed = self.recent(recent) * self.positions(torch.arange(3))
        return (placed.sum(1) * self.tags(tags)).sum(1, keepdim=True)


def test_plain_pytorch_embeddings(folder):
    model, recent, tags = Plain(), torch.randint(ROWS, (4, 3)), torch.randint(ROWS, (4, 2))
    recent[0] = torch.tensor([0, 0, 5])
    items, options = {"recent": recent, "tags": tags}, {"example_inputs": (recent, tags)}
    options |= {"exclude": ["positions"], "padding_id": {"recent": 0}}
    export_every_way(model, folder, {}, items, [4], **options)
    assert is_proved(folder)
    with serve("--model", folder) as server, package.Client(server.target) as client:
        assert_same(
            client.predict("model", None, {"recent": recent, "tags": tags}),
            "score",
            model(recent, tags),
        )


class Custom(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.parts, self.body = nn.ModuleDict(parts), forward

    def forward(self, ids, floats):
        return self.body(self.parts, ids, floats)


def test_per_sample_weights_come_with_their_ids(folder):
    model = Custom(
        lambda m, ids, floats: m.bag(ids, per_sample_weights=floats).sum(1),
        bag=nn.EmbeddingBag(ROWS, DIM, mode="sum"),
    )
    example = torch.randint(ROWS, (4, 3)), torch.rand(4, 3)
    package.export(model, folder, example_inputs=example, weighted=["bag"])
    with serve("--model", folder) as server, package.Client(server.target) as client:
        assert_same(
            client.predict("model", None, {"bag": {"ids": example[0], "weights": example[1]}}),
            "score",
            model(*example),
        )


def test_the_ids_of_a_keyed_jagged_tensor_must_go_straight_to_a_collection(folder):
    model = Custom(lambda m, ids, floats: m.bags(ids)["a"] * ids.values().sum(), bags=bags("a"))
    with pytest.raises(package.ExportError, match=r"(?s)uses ids itself.*test_heads\.py:\d+"):
        package.export(model, folder, example_inputs=(jagged({"a": [[1]]}), torch.rand(1)))


def test_a_checkpoint_gives_the_heads_weights_too(folder):
    trained, fresh = (DLRM(bags("a"), 2, [DIM], [4, 1]) for _ in range(2))
    example = torch.rand(3, 2), jagged({"a": [[1], [2, 3], []]})
    before = fresh(*example)
    package.export(
        fresh, folder, example_inputs=example, checkpoint={"model": trained.state_dict()}
    )
    assert torch.equal(fresh(*example), before)
    with serve("--model", folder) as server, package.Client(server.target) as client:
        assert_same(
            client.predict(
                "model", None, [example[1], {"dense_features": package.Dense(example[0])}]
            ),
            "score",
            trained(*example),
        )


def test_masked_attention_takes_an_empty_history_and_a_listwise_head_one_request(folder):
    def forward(m, ids, floats):
        rows = m.rows(ids)["history"]
        history, mask = rows.to_padded_dense(4), torch.arange(4) >= rows.lengths()[:, None]
        floats += 1
        attended, _ = m.attention(
            floats[:, None], history, history, key_padding_mask=mask, need_weights=False
        )
        return attended.sum((1, 2)).softmax(0)

    model = Custom(
        forward,
        rows=EmbeddingCollection([EmbeddingConfig(ROWS, DIM, "t", feature_names=["history"])]),
        attention=nn.MultiheadAttention(DIM, 2, batch_first=True),
    ).eval()
    histories, floats = [[1, 2], [], [3], [4, 5, 6]], torch.rand(4, DIM)
    with pytest.warns(UserWarning, match=r"score: Softmax \(.*\) works across candidates"):
        package.export(model, folder, example_inputs=(jagged({"history": histories}), floats))
    assert not is_proved(folder)
    expected = torch.cat(
        [
            model(jagged({"history": histories[at : at + 2]}), floats[at : at + 2].clone())
            for at in (0, 2)
        ]
    )
    with serve("--model", folder) as server, package.Client(server.target) as client:
        reply = client.predict(
            "model", None, {"history": histories, "floats": package.Dense(floats)}, counts=[2, 2]
        )
    assert_same(reply, "score", expected)


def test_an_edit_in_place_that_the_cut_would_lose_is_refused(folder):
    def forward(m, ids, floats):
        pooled = m.bags(ids)
        pooled.values().mul_(2)
        return (pooled["a"] * floats).sum(1)

    with pytest.raises(package.ExportError, match="disagree on 'score'"):
        package.export(
            Custom(forward, bags=bags("a", "b")),
            folder,
            example_inputs=(jagged({"a": [[1]], "b": [[2]]}), torch.rand(1, DIM)),
        )


def test_the_proof_tells_usual_rankers_from_listwise_ones(folder):
    """All are outputs of one model, since an export takes seconds."""

    def forward(m, ids, x):
        rows, count = m.rows(ids), x.size(0)
        history, lengths = rows["history"].to_padded_dense(4), rows["history"].lengths()
        tags = rows["tags"]
        tags = torch.ops.fbgemm.jagged_2d_to_dense(m.linear(tags.values()), tags.offsets(), 3)
        absent = torch.arange(4) >= lengths[:, None]
        encoded = m.transformer(history, src_key_padding_mask=absent & (torch.arange(4) > 0))
        last = (lengths - 1).clamp(0, 3)[:, None, None].expand(-1, 1, DIM)
        experts = torch.stack([x, x.tanh(), m.linear(x)], 1)
        upper = torch.triu_indices(3, 3, 1)
        edited = x.clone()
        edited[:, 1] = x[:, 0]
        tokens = torch.cat([m.linear.bias.repeat(count, 1, 1), history], 1)
        independent = {
            "deep_fm": m.deep([x, history]) + m.fm([x, history]),
            "cross": m.mixture(m.vector(m.cross(x))),
            "mmoe": torch.einsum("be,bed->bd", x[:, :3].softmax(1), experts),
            "pairs": torch.bmm(experts, experts.transpose(1, 2))[:, upper[0], upper[1]],
            "transformer": encoded.gather(1, last).squeeze(1),
            "token": m.attention(tokens, tokens, tokens)[0][:, 0],
            "merged": m.norm(history.reshape(-1, DIM)).view(count, -1),
            "mean_of_history": history.sum(1) / lengths.clamp(min=1)[:, None] + tags.amax(1),
            "evolved": m.gru(history)[0][:, -1],
            "convolved": m.conv(history.transpose(1, 2)).flatten(1),
            "within_rows": x.sort(1).values.cumsum(1).flip(1).roll(1, 1) + x.new_ones(count, 1),
            "parts": nn.functional.normalize(x).chunk(2, 1)[1] * edited.std(1, keepdim=True),
        }
        return independent | {name: mix(x) for name, mix in listwise.items()}

    listwise = {
        "softmax": lambda x: x.softmax(0),
        "centred": lambda x: x - x.mean(0),
        "sorted": lambda x: x.sort(0).values,
        "summed": lambda x: x.cumsum(0),
        "flipped": lambda x: x.flip(0),
        "rolled": lambda x: x.roll(1, 0),
        "attended": lambda x: (x @ x.T).softmax(1) @ x,
        "numbered": lambda x: x + torch.arange(x.size(0))[:, None],
        "shared": lambda x: x / x.size(0),
        "shuffled": lambda x: x.T.reshape(-1, DIM),
        "first": lambda x: x - x[:1],
    }
    model = Custom(
        forward,
        rows=EmbeddingCollection(
            [EmbeddingConfig(ROWS, DIM, "t", feature_names=["history", "tags"])]
        ),
        linear=nn.Linear(DIM, DIM),
        norm=nn.BatchNorm1d(DIM),
        conv=nn.Conv1d(DIM, 2, 2),
        gru=nn.GRU(DIM, 2, batch_first=True),
        deep=DeepFM(nn.Linear(5 * DIM, 1)),
        fm=FactorizationMachine(),
        cross=CrossNet(DIM, 1),
        vector=VectorCrossNet(DIM, 1),
        mixture=LowRankMixtureCrossNet(DIM, 1, 2, 2),
        attention=nn.MultiheadAttention(DIM, 2, batch_first=True),
        transformer=nn.TransformerEncoderLayer(DIM, 2, 16, activation="gelu", batch_first=True),
    )
    example = jagged({"history": [[1, 2], [3]], "tags": [[4], []]}), torch.rand(2, DIM)
    options = {"example_inputs": example, "request_only": ["history"]}
    with one_trace():
        with pytest.warns(UserWarning, match="will not run the head in slices") as caught:
            package.export(model, folder, **options)
        lines = str(caught.pop(UserWarning).message).splitlines()[1:]
        assert [line.split(":")[0].strip() for line in lines] == list(listwise), lines
        assert not is_proved(folder)

        listwise.clear()
        items = {"floats": package.Dense(torch.rand(7, DIM)), "tags": random_bags(7, 4)}
        assert_factoring_agrees(model, folder, {"history": [[], [1, 2]]}, items, [3, 4], **options)
    assert folder.with_name("all").joinpath("items.onnx").exists()


def test_a_branch_on_the_number_of_candidates_is_refused(folder):
    model = Custom(
        lambda m, ids, floats: m.bag(ids) * (floats if floats.size(0) > 1 else 1),
        bag=nn.EmbeddingBag(ROWS, DIM),
    )
    example = torch.randint(ROWS, (4, 3)), torch.rand(4, 1)
    with pytest.raises(package.ExportError, match="'score' changes with the number of candidates"):
        package.export(model, folder, example_inputs=example)
