"""The idioms of ordinary PyTorch rankers: each gives PyTorch's scores, or a refusal that helps."""

import random

import pyarrow as pa
import pytest
import torch
from heads import needs_onnx_runtime
from programs import serve, sparch
from torch import nn
from torch.nn import functional
from whole_models import COUNTS, assert_serves, draw, padded, predict

import sparch as package
from sparch._export.rules import read_config
from sparch._protos import enum_of, message

pytestmark = needs_onnx_runtime
ROWS, DIM, LENGTH = 30, 4, 5
USER = "user", "history", "mask", "length", "age"


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


class Model(nn.Module):
    """Its outputs are those of some functions, each of which takes the model and the inputs."""

    def __init__(self, **outputs):
        super().__init__()
        self.outputs = outputs
        self.items, self.other = nn.Embedding(ROWS, DIM), nn.Embedding(ROWS, DIM)
        self.joint, self.positions = nn.Embedding(3 * ROWS, DIM), nn.Embedding(LENGTH, DIM)
        self.bag = nn.EmbeddingBag(ROWS, DIM, mode="mean", padding_idx=0)
        self.sums, self.scaled = nn.EmbeddingBag(ROWS, DIM, mode="sum"), Scaled(ROWS, DIM)
        self.kinds = nn.Embedding.from_pretrained(torch.randint(ROWS, (ROWS, 1)).float())
        self.table = nn.Parameter(torch.randn(ROWS, DIM))
        self.register_buffer("kind_of", torch.randint(ROWS, (ROWS,)))
        self.register_buffer("offsets", torch.arange(3) * ROWS)
        self.linear, self.gru = nn.Linear(DIM, DIM), nn.GRU(DIM, DIM, batch_first=True)

    def forward(self, x):
        return {name: function(self, x) for name, function in self.outputs.items()}


def make(rows):
    history = padded(rows, LENGTH, ROWS)
    return {
        "user": torch.randint(ROWS, (rows,)),
        "history": history,
        "mask": history > 0,
        "length": (history > 0).sum(1),
        "age": torch.rand(rows, 1) * 9,
        "item": torch.randint(ROWS, (rows,), dtype=torch.int32),
        "raw": torch.randint(2**40, (rows,)),
        "fields": torch.randint(ROWS, (rows, 3)),
        "floats": torch.randint(ROWS, (rows, 3)).float(),
        "weights": torch.rand(rows, 3),
    }


def masked_mean(m, x):
    mask = (x["history"] != 0).unsqueeze(-1).float()
    return (m.items(x["history"]) * mask).sum(1) / mask.sum(1).clamp(min=1)


def attention(m, x):
    history = m.items(x["history"])
    logits = (history * m.items(x["item"])[:, None]).sum(2).masked_fill(x["history"] == 0, -1e9)
    return (logits.softmax(1)[..., None] * history).sum(1)


def by_length(m, x):
    real = torch.arange(LENGTH) < x["length"][:, None]
    return torch.bmm(real[:, None].float(), m.other(x["history"]))[:, 0] / x["length"][:, None]


def large_ids(m, x):
    raw = x["raw"] * 3 - 2**39
    edited = raw % (2 * ROWS)
    edited[edited >= ROWS] = 1
    ids = [
        raw.clamp(-(2**31) - 5, 2**39),
        torch.minimum(raw, x["item"] + 2**31 - 99).maximum(raw - 7),
        torch.div(raw, 7, rounding_mode="floor"),
        torch.div(raw, 7, rounding_mode="trunc"),
        (raw * 2**20 + 1).fmod(1000) * raw.sign(),
        edited,
    ]
    return m.items(torch.stack(ids, 1) % ROWS).mean(1)


# Each gives [rows, DIM].
FREE = {
    "direct": lambda m, x: m.items(x["item"]),
    "second_module": lambda m, x: m.other(x["item"].long()),
    "unsqueezed": lambda m, x: m.items(x["user"].unsqueeze(1)).squeeze(1),
    "column": lambda m, x: m.items(x["fields"][:, 1]),
    "float_columns": lambda m, x: m.other(x["floats"][:, 1:].long()).prod(1),
    "offsets": lambda m, x: m.joint(x["fields"] + m.offsets).mean(1),
    "stacked": lambda m, x: m.joint(torch.stack([x["user"], x["item"] + ROWS], 1)).prod(1),
    "time_major": lambda m, x: m.items(x["history"].T).amax(0),
    "functional": lambda m, x: functional.embedding(x["item"], m.table),
    "subclass": lambda m, x: m.scaled(x["user"]),
    "placed": lambda m, x: (m.items(x["history"]) * m.positions(torch.arange(LENGTH))).sum(1),
    "tied": lambda m, x: (m.other(x["user"]) @ m.other.weight.T)[:, :DIM],
    "chunked": lambda m, x: m.items(x["item"]).chunk(2, 1)[1].repeat(1, 2),
    "bag": lambda m, x: m.bag(x["history"]),
    "weighted": lambda m, x: m.sums(x["fields"], per_sample_weights=x["weights"]),
    "masked_mean": masked_mean,
    "mask_input": lambda m, x: (m.other(x["history"]) * x["mask"][..., None]).sum(1),
    "attention": attention,
    "last": lambda m, x: (
        m.gru(m.items(x["history"]))[0]
        .gather(1, (x["length"] - 1)[:, None, None].expand(-1, 1, DIM))
        .squeeze(1)
    ),
}
COMPUTED = {
    "hashed": lambda m, x: m.items(x["raw"] % ROWS) + m.other(x["raw"] // ROWS % ROWS),
    "user_hashed": lambda m, x: m.items((x["user"] * 7 + 3) % ROWS),
    "crossed": lambda m, x: m.other((x["user"] * 31 + x["item"]) % ROWS),
    "bucket": lambda m, x: m.items((x["age"][:, 0] / 2).floor().long().clamp(0, ROWS - 1)),
    "side_table": lambda m, x: m.other(m.kind_of[x["item"]]),
    "side_module": lambda m, x: m.items(m.kinds(x["user"]).long()[:, 0]),
    "weights_of_inputs": lambda m, x: m.sums(x["fields"], per_sample_weights=x["weights"].exp()),
    "by_length": by_length,
    "large": large_ids,
}


def config_of(folder):
    return read_config(folder / "model.pbtxt")[0]


def lookups_of(folder):
    return [
        (x.feature, c.request_only, enum_of(x, "pooling"))
        for c in config_of(folder).collections
        for x in c.lookups
    ]


@pytest.mark.filterwarnings("error:a server will not run the head in slices")
def test_slices_casts_and_offsets_need_no_id_graph(folder):
    assert_serves(Model(**FREE), folder, make, USER)
    assert not (folder / "ids.onnx").exists()
    assert {("user", True, "NONE"), ("fields[1]", False, "NONE")} <= {*lookups_of(folder)}


@pytest.mark.filterwarnings("error:a server will not run the head in slices")
def test_other_ids_are_computed_before_the_lookups(folder):
    report = assert_serves(Model(**COMPUTED), folder, make, USER)
    assert (folder / "ids.onnx").exists()
    assert sum(side for _, side, _ in lookups_of(folder)) == 4
    sparch("quantize", folder, small := folder.with_name("small"))
    assert "WRONG" not in sparch("verify", small)
    users, items, _ = draw(make, USER)
    with serve("--model", small) as server, package.Client(server.target) as client:
        assert predict(client, small, report, users, items)["hashed"].shape == (sum(COUNTS), DIM)
        sparch("bench", "--target", server.target, "--model", "small", "--seconds", 0.1)
        del items["raw"]
        with pytest.raises(package.InvalidRequest, match='"raw" is missing'):
            predict(client, small, report, users, items)


def test_masked_sums_and_means_are_pooled_bags(folder):
    def rows(m, x):
        return m.other(x["history"])

    def real(x):
        return x["history"] > 0

    model = Model(
        mean=masked_mean,
        filled=lambda m, x: rows(m, x).masked_fill(~real(x)[..., None], 0).sum(1),
        product=lambda m, x: (
            torch.bmm(real(x)[:, None].float(), m.joint(x["history"]))[:, 0]
            / (real(x).sum(1, keepdim=True) + 1e-16)
        ),
        item=FREE["direct"],
    )
    report = assert_serves(model, folder, make, ["history"], format_version=1)
    assert [pooling for *_, pooling in lookups_of(folder)] == ["MEAN", "SUM", "MEAN", "NONE"]
    assert report.format_version == config_of(folder).format_version == 1
    whole = {"history": torch.tensor([[7, 9, 0, 0, 0]]), "item": torch.tensor([1])}
    with serve("--model", folder) as server, package.Client(server.target) as client:
        reply = client.predict("model", {"history": [7, 9]}, {"item": [1]})
    torch.testing.assert_close(torch.tensor(reply["mean"]), model(whole)["mean"].detach())


def test_what_only_looks_like_a_mean_is_not_one(folder):
    def divided(change, threshold=0):
        def pool(m, x):
            mask = (x["history"] > threshold)[..., None]
            return (m.items(x["history"]) * mask).sum(1) / change(mask.sum(1))

        return pool

    model = Model(
        smoothed=divided(lambda n: n + 1),
        at_least_two=divided(lambda n: n.clamp(min=2)),
        frequent_only=divided(lambda n: n.clamp(min=1), threshold=5),
    )
    assert_serves(model, folder, make)
    assert {pooling for *_, pooling in lookups_of(folder)} == {"SUM"}


def test_named_columns_may_be_request_only(folder):
    class Fields(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(3 * ROWS, DIM)

        def forward(self, x):
            rows = self.table(x + x.new_tensor([0, ROWS, ROWS, 2 * ROWS]))
            return (rows.sum(1) ** 2 - (rows**2).sum(1)).sum(1) + (x[:, 3] % 2)

    def fields(rows):
        widths = {"user": 1, "pair": 2, "item": 1}
        return {name: torch.randint(ROWS, (rows, width)) for name, width in widths.items()}

    def matrix(named):
        return (torch.cat([named[name] for name in ("user", "pair", "item")], 1),)

    columns = {"x": ["user", "pair", "pair", "item"]}
    assert_serves(Fields(), folder, fields, ["user", "pair"], matrix, columns=columns)
    assert [side for _, side, _ in lookups_of(folder)] == [True, True, False]
    with pytest.raises(package.ExportError, match="'x' has 4 columns"):
        package.export(
            Fields(), folder / "x", example_inputs=matrix(fields(2)), columns={"x": ["a"]}
        )


class Direct(nn.Module):
    def __init__(self):
        super().__init__()
        self.deep, self.wide = nn.Embedding(ROWS, DIM), nn.Embedding(ROWS, 1)
        self.people, self.linear = nn.Embedding(ROWS, DIM), nn.Linear(DIM, DIM)

    def forward(self, user, item):
        return (self.linear(self.people(user)) * self.deep(item)).sum(1) + self.wide(item)[:, 0]


EXAMPLE = torch.tensor([3, 4, 5]), torch.tensor([6, 7, 8])
SCORED = torch.tensor([3, 3]), torch.tensor([1, 2])


def scores(folder, user, items):
    with serve("--model", folder) as server, package.Client(server.target) as client:
        return torch.tensor(client.predict(folder.name, user, items)["score"])


def test_the_names_of_modules_are_still_accepted(folder):
    model = Direct().requires_grad_(False)
    report = package.export(model, folder, example_inputs=EXAMPLE, request_only=["people"])
    assert "user: 1 id for each request\n" in str(report)
    table = pa.table({"user": [3, 3], "item": [1, 2]})
    with serve("--model", folder) as server, package.Client(server.target) as client:
        assert list(client.metadata("model").features) == ["deep", "wide", "people"]
        for scored in (
            client.predict("model", {"user": [3]}, {"item": [1, 2]})["score"],
            client.predict("model", {"people": [3]}, {"deep": [1, 2], "wide": [1, 2]})["score"],
            client.score("model", table)["score"].to_pylist(),
        ):
            torch.testing.assert_close(torch.tensor(scored), model(*SCORED))

    old = folder.with_name("old")
    options = {"request_only": ["user"], "format_version": 1}
    report = package.export(model, old, example_inputs=EXAMPLE, **options)
    assert (list(report.inputs), config_of(old).format_version) == (["deep", "wide", "people"], 1)


def test_a_module_may_have_the_name_of_an_input_that_feeds_others_too(folder):
    class Factors(nn.Module):
        def __init__(self):
            super().__init__()
            self.user, self.item, self.user_bias = (nn.Embedding(ROWS, n) for n in (DIM, DIM, 1))

        def forward(self, user, item, step):
            return (self.user(user) * self.item(item)).sum(1) + self.user_bias(user)[:, 0]

    model, example = Factors().requires_grad_(False), (*EXAMPLE, torch.tensor(3))
    package.export(model, folder, example_inputs=example, request_only=["user", "user_bias"])
    for user in {"user": [3]}, {"user": [3], "user_bias": [3]}:
        torch.testing.assert_close(scores(folder, user, {"item": [1, 2]}), model(*SCORED, 0))

    # Naming one of the input's two modules leaves the other as it was.
    apart = folder.with_name("apart")
    package.export(model, apart, example_inputs=example, request_only=["user_bias"])
    served = scores(apart, {"user_bias": [3]}, {"user": [3, 3], "item": [1, 2]})
    torch.testing.assert_close(served, model(*SCORED, 0))


def test_short_and_long_histories(folder):
    def shifted(m, x):
        return (m.other(x["recent"].clamp(min=0)).tanh() * (x["recent"] >= 0)[..., None]).sum(1)

    model = Model(score=lambda m, x: attention(m, x) + shifted(m, x))
    rows = {"history": [[4, 5, 6, 7, 8]], "recent": [[3, 4, -1]], "item": [1]}
    example = {name: torch.tensor(values) for name, values in rows.items()}
    report = package.export(model, folder, example_inputs=(example,), keep={"history": "last"})
    assert "recent: 3 ids, padded with -1," in str(report)
    served = scores(folder, None, {"history": [range(1, 9)], "recent": [[3, 4]], "item": [1]})
    torch.testing.assert_close(served, model(example)["score"].detach())


def test_format_version_1_says_what_prevents_it(folder):
    model = Model(hashed=COMPUTED["user_hashed"], attention=attention)
    with pytest.raises(
        package.ExportError, match=r"(?s)computes the ids 'ids for items'.*'history'"
    ):
        package.export(model, folder, example_inputs=(make(3),), format_version=1)
    assert not folder.exists()


def test_exact_lengths(folder):
    package.export(Direct(), folder, example_inputs=EXAMPLE, exact_lengths=["item"])
    assert len(scores(folder, None, {"user": [[1, 2]], "item": [1]})) == 1
    with pytest.raises(package.InvalidRequest, match="bag 1 has 2 ids, not 1"):
        scores(folder, None, {"user": [1, 1], "item": [1, [2, 3]]})


def test_compiled_models_and_their_checkpoints(folder):
    trained = Direct().requires_grad_(False)
    expected = trained(*SCORED)
    trained.linear = torch.compile(trained.linear)
    compiled = torch.compile(trained)
    package.export(compiled, folder, example_inputs=EXAMPLE)
    with torch.device("meta"):
        empty = Direct()
    loaded = folder.with_name("loaded")
    package.export(empty, loaded, example_inputs=EXAMPLE, checkpoint=compiled.state_dict())
    for each in folder, loaded:
        torch.testing.assert_close(scores(each, None, {"user": [3, 3], "item": [1, 2]}), expected)


class Custom(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.items, self.bag, self.body = nn.Embedding(ROWS, DIM), nn.EmbeddingBag(ROWS, DIM), body
        self.gru = nn.GRU(DIM, DIM, batch_first=True)

    def forward(self, ids, more):
        return self.body(self, ids, more)


def test_a_checkpoint_reaches_every_use_of_a_weight_or_is_refused(folder):
    def halves(m, ids, _):
        return m.items.weight.split(ROWS // 2)[1][ids].sum(1) + m.bag(ids[:, None])[:, 0]

    trained = Custom(halves).requires_grad_(False)
    package.export(Custom(halves), folder, example_inputs=SCORED, checkpoint=trained.state_dict())
    torch.testing.assert_close(scores(folder, None, {"ids": [3, 3]}), trained(*SCORED))

    fresh = Custom(lambda m, ids, _: m.layers[0](m.items(ids)[:, None])[0])
    fresh.layers = [fresh.gru]
    with pytest.raises(package.ExportError, match=r"reaches gru\.weight.*ModuleList"):
        package.export(fresh, folder / "x", example_inputs=SCORED, checkpoint=trained.state_dict())


def test_flat_ids_are_rows_of_several(folder):
    model = Custom(
        lambda m, ids, more: (m.items(ids).view(more.size(0), -1, DIM).sum(1) * more).sum(1)
    )
    ids, more = torch.randint(ROWS, (12,)), torch.rand(4, DIM)
    package.export(model, folder, example_inputs=(ids, more))
    served = scores(folder, None, {"ids": ids.view(4, 3), "more": package.Dense(more)})
    torch.testing.assert_close(served, model(ids, more).detach())


def test_flat_ids_with_offsets_are_bags_of_any_length(folder):
    model = Custom(lambda m, ids, offsets: m.bag(ids, offsets).tanh().sum(1))
    example = torch.tensor([1, 2, 3, 4]), torch.tensor([0, 1, 1])
    package.export(model, folder, example_inputs=example)
    served = scores(folder, None, {"ids": [[1], [], [2, 3, 4]]})
    torch.testing.assert_close(served, model(*example).detach())


def test_small_scores_are_right_in_relative_terms(folder):
    ends = [torch.sigmoid, functional.logsigmoid, functional.softplus, lambda x: x.sigmoid().log()]
    model = Custom(lambda m, ids, x: [end(x + 0 * m.items(ids)[:, 0]) for end in ends])
    logits = torch.tensor([-11.81, -11.80, -17, -18, -60, 0, 3, 17, 18])
    example = torch.zeros(len(logits), dtype=torch.int64), logits
    package.export(model, folder, example_inputs=example)
    with serve("--model", folder) as server, package.Client(server.target) as client:
        reply = client.predict("model", None, {"ids": example[0], "more": package.Dense(logits)})
    for number, (actual, end) in enumerate(zip(reply.values(), ends, strict=True)):
        # PyTorch's own logarithm of a number near 1 has few digits.
        atol = 2e-7 if number == 3 else 0
        torch.testing.assert_close(torch.tensor(actual), end(logits), rtol=1e-5, atol=atol)


def test_a_tiny_constant_is_not_optimised_away(folder):
    model = Custom(lambda m, ids, x: (x + 1e-9).log() + m.items(ids).sum(1))
    example = torch.tensor([1, 2]), torch.tensor([1.0, 2.0])
    package.export(model, folder, example_inputs=example)
    served = scores(folder, None, {"ids": [1, 2], "more": package.Dense([0, 0])})
    torch.testing.assert_close(served, model(example[0], torch.zeros(2)).detach())


def packed(m, ids, lengths):
    sequence = nn.utils.rnn.pack_padded_sequence(m.items(ids), lengths, True, False)
    return m.gru(sequence)[1][0]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (packed, r"(?s)pack_padded_sequence.*test_plain_models.py:\d+: sequence =.*padded batch"),
        (lambda m, ids, n: m.items(ids + ROWS).sum(1), r"(?s)IndexError.*\.py:\d+: .*ids \+ ROWS"),
        (lambda m, ids, n: m.items(ids)[:, 9], r"(?s)forward fails.*IndexError.*\.py:\d+: .*9"),
        (lambda m, ids, n: m.items(ids if n.max() > 1 else ids * 0), r"(?s)n\.max.*torch\.where"),
        (lambda m, ids, n: m.items(ids.flip(0)), r"(?s)across candidates.*ids\.flip.*exclude="),
        (lambda m, ids, n: m.items(m.items(ids).argmax(2)), r"(?s)another lookup.*exclude="),
        (lambda m, ids, n: m.items(ids % n[:, None]), r"(?s)divisor.*\.py:\d+"),
        (lambda m, ids, n: m.items(ids).view(len(ids), -1), r"every batch size"),
        (lambda m, ids, n: m.items(ids) * (2 if ids.size(0) > 900 else 1), "for 901 rows"),
        (lambda m, ids, n: m.items.weight[ids], "no embedding table.*F.embedding"),
        (lambda m, ids, n: m.items(ids) + torch.rand(1), "disagree on 'score'"),
        (lambda m, ids, n: m.items(ids).logcumsumexp(1).digamma(), r"(?s)digamma.*\.py:\d+"),
    ],
)
@pytest.mark.filterwarnings("ignore:a server will not run the head in slices")
def test_a_refusal_names_the_line_and_the_way_out(folder, body, words):
    example = torch.randint(ROWS, (3, LENGTH)), torch.tensor([3, 2, 1])
    with pytest.raises(package.ExportError, match=words):
        package.export(Custom(body), folder, example_inputs=example)
    assert not folder.exists()


def test_the_example_is_stored_only_on_request(folder):
    model = Model(score=lambda m, x: m.items(x["raw"] % ROWS) * x["age"])
    example = {"raw": torch.tensor([987654321]), "age": torch.tensor([[61.25]])}
    for store in False, True:
        path = folder.with_name(str(store))
        package.export(model, path, example_inputs=(example,), store_example=store)
        requests = message("GoldenRequests").FromString((path / "golden.binpb").read_bytes())
        assert ("987654321" in str(requests), "61.25" in str(requests)) == (store, store)
        assert "score" in sparch("verify", path)


def test_validation_shows_what_quantising_does(folder):
    model, batches = Direct(), [tuple(torch.randint(ROWS, (2, 200))) for _ in range(2)]
    options = {"example_inputs": EXAMPLE, "validation": iter(batches), "quantize": "int2"}
    report = package.export(model, folder, **options)
    user, item = map(torch.cat, zip(*batches, strict=True))
    before, after = model(user, item).detach(), scores(folder, None, {"user": user, "item": item})
    old, new = ((each[:, None] - each).sign() for each in (before, after))
    change = report.validation["score"]
    assert change.largest == pytest.approx(float((after - before).abs().max()), rel=1e-3)
    swapped = float((old != new)[old != 0].float().mean())
    assert change.swapped_pairs == pytest.approx(swapped, abs=0.005)
    assert swapped > 0.01
    assert "swaps" in str(report)


HOSTILE = {
    "reordered": lambda m, x: m.items(x["item"].roll(1)),
    "first_row": lambda m, x: m.items(x["item"] * 0 + x["user"][0]),
    "sorted": lambda m, x: m.items(x["fields"].sort(1).values)[:, 0],
    "running_mask": lambda m, x: (
        m.items(x["history"]) * (x["history"] != 0).cumprod(1).flip(1)[..., None]
    ).sum(1),
    "edited": lambda m, x: m.items(x["user"].clone().clamp_(max=9)).relu_(),
    "reshaped": lambda m, x: m.items(x["fields"].reshape(-1)).reshape(-1, 3, DIM)[:, 2],
}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.filterwarnings("ignore:a server will not run the head in slices")
def test_a_random_model_gives_pytorchs_scores_or_is_refused(folder, seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    idioms = choose.sample([*FREE.values(), *COMPUTED.values()], 4)
    hostile = [*HOSTILE.values()][seed % len(HOSTILE)]

    def score(m, x):
        first, *others = (idiom(m, x) for idiom in (*idioms, hostile))
        for number, other in enumerate(others):
            first = m.linear(first).tanh() * other if number % 2 else first + other
        return first.sum(1)

    names = [name for name in make(1) if choose.random() < 0.5]
    try:
        assert_serves(Model(score=score), folder, make, names, mutable=seed % 2 == 0)
    except package.ExportError:
        assert hostile in (HOSTILE["reordered"], HOSTILE["first_row"], HOSTILE["running_mask"])
        assert not folder.exists()
