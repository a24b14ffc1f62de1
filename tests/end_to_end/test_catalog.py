"""The server's catalog and item cache, on folders and updates that are written by hand."""

import json
import struct
import time

import numpy as np
import pytest
import tritonclient.grpc as triton
from heads import graph_bytes, needs_onnx_runtime, write_head_model
from loopback import wait_until
from mutable_models import draft, publish
from programs import run, serve, sparch
from safetensors.numpy import save_file
from triton_calls import connect, inputs

import sparch as package

pytestmark = needs_onnx_runtime

# Row i of "t" is [i, 1].
CONFIG = """format_version: 2
tables { name: "t" mutable: true optimizer: SGD }
collections { name: "u" request_only: true lookups { feature: "user" table: "t" } }
collections { name: "c" lookups { feature: "tags" table: "t" } }
dense_features { name: "price" default_value: 0.5 }
head { file: "head.onnx" }
item_graph { file: "items.onnx" }
"""
ITEM_PART = """
  scale = Constant <value = float {%d}> ()
  scaled = Mul(tags, scale)
  part = Add(scaled, price)"""
SCORE = """
  product = Mul(user, part)
  axes = Constant <value = int64[1] {1}> ()
  score = ReduceSum <keepdims = 0> (product, axes)"""
ITEM_INPUTS = "float[N, 2] tags, float[N, 1] price"
ITEM_GRAPH = f"items ({ITEM_INPUTS}) => (float[N, 2] part) {{{ITEM_PART}}}"
HEAD = f"head (float[N, 2] user, float[N, 2] part) => (float[N] score) {{{SCORE}}}"
PLAIN = f"head (float[N, 2] user, {ITEM_INPUTS}) => (float[N] score) {{{ITEM_PART}{SCORE}}}"
SOFTMAX = HEAD.replace("score = ", "sums = ").replace("axes)", "axes) score = Softmax(sums)")

# Each item has its tags and its price.
ITEMS = {7: ([1, 2], 10), -1: ([], 3), 2**40: ([9], 0)}


def write_catalog_model(folder, items=ITEMS, settings="", head=HEAD, item_graph=ITEM_GRAPH % 1):
    catalog = f"""catalog {{ key: "id" items: {len(items)} {settings}
      columns {{ name: "tags" }} columns {{ name: "price" dim: 1 }}
      records {{ file: "catalog.safetensors" tensor: "records" }} }}"""
    write_head_model(folder, head, CONFIG + catalog, "true" if head == HEAD else None)
    (folder / "items.onnx").write_bytes(graph_bytes(item_graph))
    records = b"".join(
        struct.pack(f"<qi{len(tags)}if", key, len(tags), *tags, price)
        for key, (tags, price) in items.items()
    )
    save_file({"records": np.frombuffer(records, np.int32)}, folder / "catalog.safetensors")
    return folder


def item_tensors(items):
    return {
        "catalog/keys": np.array([*items], np.int64),
        "catalog/tags.lengths": np.array([len(tags) for tags, _ in items.values()], np.int32),
        "catalog/tags.values": np.array([t for tags, _ in items.values() for t in tags], np.int64),
        "catalog/price.values": np.array([[price] for _, price in items.values()], np.float32),
    }


def graph_tensor(graph):
    return np.frombuffer(graph_bytes(graph, "true"), np.uint8)


def status_of(server):
    return json.loads(sparch("status", "--target", server.target, "--json"))


def test_a_stock_triton_client_ranks_by_key_and_over_all_items(tmp_path):
    folder = write_catalog_model(tmp_path / "shop", settings="unknown_key: EMPTY_FEATURES")
    user = {"user.values": np.array([2]), "user.lengths": np.array([1])}
    keys = {"id.values": np.array([7, 404, 2**64 - 1], np.uint64), "id.lengths": np.array([1] * 3)}
    everything = {
        "candidates": np.array([-1]),
        "top_k.exclude.values": np.array([7]),
        "top_k.exclude.lengths": np.array([1]),
    }
    with (
        serve("--model", folder, metrics="127.0.0.1:0") as server,
        connect(server.target) as client,
    ):
        wanted = [triton.InferRequestedOutput(name) for name in ("score", "catalog.unknown")]
        reply = client.infer("shop", inputs(user | keys), outputs=wanted)
        assert reply.as_numpy("score").tolist() == [38, 1.5, 9]
        assert reply.as_numpy("catalog.unknown").tolist() == [0, 1, 0]
        reply = client.infer("shop", inputs(user | everything), parameters={"top_k": 1})
        assert reply.as_numpy("top_k.ids").tolist() == [2**40]
        assert reply.as_numpy("score").tolist() == [19]

        config = client.get_model_config("shop").config
        assert [each.name for each in config.input if not each.optional] == [*user]
        metrics = server.metrics()
        assert metrics['sparch_unknown_keys_total{model="shop"}'] == 1
        assert metrics['sparch_item_cache_lookups_total{model="shop",outcome="hit"}'] == 5
        assert metrics['sparch_item_cache_lookups_total{model="shop",outcome="miss"}'] == 0
        assert metrics['sparch_catalog_items{model="shop",version="1"}'] == 3
        assert metrics['sparch_item_cache_items{model="shop",version="1"}'] == 3


def test_an_item_graph_that_takes_a_sent_feature_gets_the_cached_embeddings(tmp_path):
    folder = write_catalog_model(tmp_path / "shop")
    config = (folder / "model.pbtxt").read_text().replace('columns { name: "price" dim: 1 }', "")
    (folder / "model.pbtxt").write_text(config.replace("items: 3", "items: 1"))
    save_file({"records": np.array([7, 0, 2, 1, 2], np.int32)}, folder / "catalog.safetensors")
    with serve("--model", folder) as server, package.Client(server.target) as client:
        candidates = {"id": [7, 7], "price": package.Dense([10, 0])}
        assert client.predict("shop", {"user": 2}, candidates)["score"].tolist() == [38, 8]
        assert int(status_of(server)["versions"][0]["catalog"]["cache_hits"]) == 2


class Shop:
    """Works out the scores from nothing, and makes random updates. All its numbers are exact."""

    def __init__(self, seed):
        self.random, self.scale = np.random.default_rng(seed), 1
        self.rows = np.stack([np.arange(1000), np.ones(1000)], 1).astype(np.float32)
        self.items = self.new_items(range(60))

    def new_items(self, keys):
        draw = self.random.integers
        return {int(key): (draw(20, size=draw(4)).tolist(), int(draw(9))) for key in keys}

    def score(self, user, key):
        tags, price = self.items[key]
        return float(self.rows[user] @ (self.scale * self.rows[tags].sum(0) + price))

    def update(self):
        random, tensors = self.random, {}
        kinds = random.choice(["rows", "items", "removals", "head"], 2, p=[0.4, 0.3, 0.15, 0.15])
        if "rows" in kinds:
            ids = random.choice(20, 2, replace=False)
            self.rows[ids] = random.integers(-9, 9, (2, 2))
            tensors |= {"t.ids": ids, "t.rows": self.rows[ids]}
        if "removals" in kinds:
            tensors["catalog/remove_keys"] = random.integers(80, size=4)
            self.items = {
                k: v for k, v in self.items.items() if k not in tensors["catalog/remove_keys"]
            }
        if "items" in kinds:
            changed = self.new_items(random.integers(80, size=5))
            self.items |= changed
            tensors |= item_tensors(changed)
        if "head" in kinds:
            self.scale += 1
            factored = {"head": HEAD, "item_graph": ITEM_GRAPH % self.scale}
            graphs = factored if random.integers(2) else {"head": PLAIN % self.scale}
            tensors |= {name: graph_tensor(graph) for name, graph in graphs.items()}
        return tensors


def test_no_reply_is_stale_through_updates_of_every_kind(tmp_path):
    shop = Shop(seed=3)
    caches = {"whole": "", "part": "cache_bytes: 4800", "none": "cache_bytes: 0"}
    for name, settings in caches.items():
        write_catalog_model(tmp_path / "models" / name / "1", shop.items, settings)
    with (
        serve("--model-repository", tmp_path / "models", "--poll-interval", 0.01) as server,
        package.Client(server.target) as client,
    ):
        for sequence in range(1, 31):
            update = shop.update()
            keys = shop.random.choice([*shop.items], 40).tolist()
            best = sorted(shop.items, key=lambda key: (-shop.score(3, key), key))[:5]
            for name in caches:
                publish(tmp_path / "models" / name / "1", update)
            for name in caches:
                while client.predict(name, {"user": 5}, {"id": []}).sequence < sequence:
                    time.sleep(0.005)
                reply = client.predict(name, {"user": 5}, {"id": keys})
                assert reply["score"].tolist() == [shop.score(5, key) for key in keys]
                top = client.predict(name, {"user": 3}, package.ALL, top_k=5)
                assert top["top_k.ids"].tolist() == best
        used = {each["model"]: each["catalog"] for each in status_of(server)["versions"]}
    assert int(used["whole"]["cache_hits"]) > 2 * int(used["whole"]["cache_misses"]) > 0
    assert 0 < int(used["part"]["cache_capacity"]) < 40
    assert 0 < int(used["part"]["cache_hits"]) < int(used["whole"]["cache_hits"])
    assert int(used["none"]["cache_hits"]) == 0


def test_versions_share_their_records_but_not_their_updates(tmp_path):
    items = {key: ([1] * 100, 0) for key in range(5000)}
    for version in "12":
        write_catalog_model(tmp_path / "shop" / version, items, "cache_bytes: 0")
    publish(tmp_path / "shop/2", item_tensors({7: ([], 1)}))
    with (
        serve("--model-repository", tmp_path) as server,
        package.Client(server.target) as client,
    ):
        wait_until(lambda: server.log.count("loaded model") == 2)
        replies = [client.predict("shop", {"user": 1}, {"id": [7]}, version=v) for v in (1, 2)]
        assert [reply["score"].tolist() for reply in replies] == [[200], [2]]
        status = status_of(server)
    records = int(status["versions"][0]["catalog"]["record_bytes"])
    assert 2_000_000 < records < int(status["memory_bytes"]) < 1.5 * records


def test_the_item_cache_shrinks_to_the_budget_and_a_catalog_must_fit_it(tmp_path):
    folder = write_catalog_model(tmp_path / "shop", {key: ([1], key) for key in range(50_000)})
    with serve("--model", folder, "--memory-budget", "7MiB") as server:
        status = status_of(server)
        assert int(status["memory_bytes"]) <= 7 << 20
        assert 0 < int(status["versions"][0]["catalog"]["cache_capacity"]) < 50_000
        with package.Client(server.target) as client:
            top = client.predict("shop", {"user": 1}, package.ALL, top_k=2)
            assert top["top_k.ids"].tolist() == [49_999, 49_998]
    result = run("sparch", "plan", folder, "--ram", "1MiB")
    assert "RAM is short" in result.stdout + result.stderr


def test_a_scan_needs_no_more_memory_than_a_block(tmp_path):
    folder = write_catalog_model(tmp_path / "shop", {key: ([1], key) for key in range(100_000)})
    with (
        serve("--model", folder, "--max-reply-memory", "1MiB") as server,
        package.Client(server.target) as client,
    ):
        top = client.predict("shop", [{"user": 1}] * 3, package.ALL, top_k=1, exclude={99_999})
        assert top["top_k.ids"].tolist() == [99_998] * 3


def test_a_head_that_compares_candidates_sees_all_items_at_once_or_is_refused(tmp_path):
    small = {key: ([], key / 1000) for key in range(5000)}
    write_catalog_model(tmp_path / "small/1", small, head=SOFTMAX)
    write_catalog_model(tmp_path / "large/1", dict.fromkeys(range(70_000), ([], 0)), head=SOFTMAX)
    with serve("--model-repository", tmp_path) as server, package.Client(server.target) as client:
        top = client.predict("small", {"user": 0}, package.ALL, top_k=1, exclude=[4999])
        weights = np.exp(np.arange(4999) / 1000)
        assert top["top_k.ids"].tolist() == [4998]
        assert top["score"] == pytest.approx(weights[-1] / weights.sum(), rel=1e-4)
        with pytest.raises(package.InvalidRequest, match=r"not proved independent.* 70000 items"):
            client.predict("large", {"user": 0}, package.ALL, top_k=1)


def test_a_gradient_step_takes_candidates_by_key(tmp_path):
    folder = write_catalog_model(tmp_path / "shop")
    with serve("--model", folder, "--learner") as server, package.Client(server.target) as client:
        ones = {"tags": np.ones((1, 2))}
        assert client.learn("shop", {}, {"id": [7]}, gradients=ones, learning_rate=1).rows == 2
        assert client.predict("shop", {"user": 5}, {"id": [7]})["score"].tolist() == [65]


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("tags", "user", "only per-candidate features"),
        ("part = Add(scaled, price)", "part = Softmax <axis = 0> (price)", "item alone"),
        ("part", "price", "item graph"),
    ],
)
def test_an_item_graph_must_depend_on_the_item_alone(tmp_path, old, new, error):
    graph = (ITEM_GRAPH % 1).replace(old, new).replace("[N, 2] part", "[N, M] part")
    result = run("sparch", "verify", write_catalog_model(tmp_path / "shop", item_graph=graph))
    assert result.returncode == 1
    assert error in result.stderr


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"catalog/keys": np.array([5, 5])}, 'column "id": item 5 is listed twice'),
        ({"catalog/price.values": None}, 'column "price": item 5 lacks it'),
        ({"catalog/price.values": np.zeros(2, np.float32)}, "is F32 [2], not F32 [2, 1]"),
        ({"catalog/price.values": np.float32([[1], [np.inf]])}, "item 6 has a value that is not"),
        ({"catalog/tags.lengths": np.array([2, -1])}, 'column "tags": item 6 has length -1'),
        ({"catalog/tags.lengths": np.array([2, 1])}, "add up to 3, but it has 1 values"),
        ({"catalog/tags.lengths": np.array([1])}, "1 lengths for 2 keys"),
        ({"catalog/title.values": np.array([1])}, 'has a tensor "catalog/title.values"'),
        ({"item_graph": graph_tensor(ITEM_GRAPH % 1)}, "an item_graph needs one"),
    ],
)
def test_a_bad_update_of_items_is_not_published(tmp_path, change, error):
    folder = write_catalog_model(tmp_path / "shop")
    tensors = item_tensors({5: ([1], 0), 6: ([], 0)}) | change
    path = draft(folder, {name: each for name, each in tensors.items() if each is not None})
    result = run("sparch", "update", folder, path)
    assert result.returncode == 1
    assert error in result.stderr
    assert not (folder / "updates").exists()
