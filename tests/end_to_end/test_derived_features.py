"""Features with a length or an alias, and derived ones, in a folder that is written by hand."""

import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton
from heads import needs_onnx_runtime
from programs import run, serve, sparch
from safetensors.numpy import save_file

import sparch as package

pytestmark = needs_onnx_runtime
CONFIG = """format_version: 2
tables { name: "t" }
collections { name: "c"
  lookups { feature: "items" table: "t" }
  lookups { feature: "pair" table: "t" }
  lookups { feature: "picked" table: "t" weighted: true }
  lookups { feature: "doubled" table: "t" } }
features { name: "items" alias: "item" }
features { name: "pair" length: 2 fill_id: 5 }
features { name: "picked" length: 2
  ids { feature: "x" columns: [1, 0] offsets: [10, 20] } weights { feature: "pair" } }
features { name: "doubled" length: 2 ids { graph_output: "twice" } }
dense_features { name: "x" dim: 2 }
head { file: "head.onnx" }
id_graph { file: "ids.onnx" }
"""
GRAPHS = {
    "head.onnx": """head (float[N, 1] items, int64[N, 2] "pair.ids") => (float[N, 2] score) {
        floats = Cast <to = 1> ("pair.ids")  score = Add(floats, items) }""",
    "ids.onnx": """ids (int64[N, 2] "pair.ids") => (int64[N, 2] twice) {
        twice = Add("pair.ids", "pair.ids") }""",
}
SENT = {"item": [1, 2, 3], "pair": [[1, 2], [3], [1, 1, 9]], "x": package.Dense([[1.9, 2]] * 3)}


def write_model(folder, config=CONFIG, versions='ir_version: 10, opset_import: ["": 18]'):
    """Row i of its table holds i."""
    folder.mkdir()
    (folder / "model.pbtxt").write_text(config)
    save_file({"t": np.arange(50, dtype=np.float32)[:, None]}, folder / "tables.safetensors")
    for name, text in GRAPHS.items():
        onnx.save(onnx.parser.parse_model(f"<{versions}> {text}"), folder / name)
    return folder


@pytest.fixture(scope="module")
def derived(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("derived") / "m")
    with (
        serve("--model", folder, metrics="127.0.0.1:0") as server,
        package.Client(server.target) as client,
    ):
        yield folder, server, client


def test_bags_are_cut_filled_and_derived(derived):
    _, server, client = derived
    reply = client.predict("m", None, SENT, outputs=["score", "pair", "picked", "doubled"])
    assert reply["score"].tolist() == [[2, 3], [5, 7], [4, 4]]
    assert reply["pair"][:, 0].tolist() == [3, 8, 2]
    assert reply["picked"][:, 0].tolist() == [12 + 2 * 21, 3 * 12 + 5 * 21, 12 + 21]
    assert reply["doubled"][:, 0].tolist() == [6, 16, 4]
    assert server.metrics()['sparch_feature_wrong_length_bags_total{feature="pair",model="m"}'] == 2
    assert len(client.predict("m", counts=[0], outputs=["doubled", "score"])["doubled"]) == 0

    both = {"item": [1], "items": [2]}
    assert client.predict("m", None, both, outputs="items")["items"] == [[2]]
    metadata = client.metadata("m")
    assert list(metadata.features) == ["items", "pair"]
    assert (metadata.features["items"].alias, metadata.features["pair"].length) == ("item", 2)
    assert metadata.outputs["picked"].features == ("pair", "x")
    assert metadata.outputs["doubled"].features == ("pair",)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"item": None}, r'"items" \(or "item"\) is missing'),
        ({"x": package.Dense([[0, np.nan]] * 3)}, '"picked": bag 0 has nan, which is no id'),
        ({"x": package.Dense([[40, 0]] * 3)}, '"picked": id 60 in bag 0 is outside'),
        ({"x": None}, '"x" is missing'),
        ({"pair": None}, '"pair" is missing'),
    ],
)
def test_errors_name_the_feature(derived, change, words):
    sent = {name: value for name, value in (SENT | change).items() if value is not None}
    with pytest.raises(package.InvalidRequest, match=words):
        derived[2].predict("m", None, sent, outputs=["items", "picked"])


def test_filled_bags_are_limited_and_may_keep_their_last_ids(tmp_path):
    config = CONFIG.replace('"pair" table: "t"', '"pair" table: "t" max_length: 2 keep: KEEP_LAST')
    with (
        serve("--model", write_model(tmp_path / "m", config), "--max-output-bytes", 1024) as server,
        package.Client(server.target) as client,
    ):
        assert client.predict("m", None, {"pair": [[1, 2, 4]]}, outputs="pair")["pair"] == [[6]]
        with pytest.raises(package.InvalidRequest, match=r"lengths would take .* over the limit"):
            client.predict("m", None, {"pair": [[]] * 100}, outputs="pair")


def test_an_alias_works_in_files_and_for_tritons_client(derived, tmp_path):
    folder, server, _ = derived
    (tmp_path / "in.csv").write_text('A title\npair,item\n"[1, 2]",7\n')
    sparch("score", tmp_path / "in.csv", "--output", tmp_path / "out.jsonl", "--model-dir", folder)
    assert "[8.0,9.0]" in (tmp_path / "out.jsonl").read_text().replace(" ", "")

    inputs = []
    for name, values in ("item.values", [7]), ("item.lengths", [1]):
        inputs.append(triton.InferInput(name, [1], "INT64"))
        inputs[-1].set_data_from_numpy(np.int64(values))
    with triton.InferenceServerClient(server.target) as client:
        reply = client.infer("m", inputs, outputs=[triton.InferRequestedOutput("items")])
    assert reply.as_numpy("items").tolist() == [[7]]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("format_version: 2", "format_version: 1", 'need "format_version: 2"'),
        ('alias: "item"', 'alias: "x"', "is the name of a dense"),
        ("columns: [1, 0]", "columns: [2, 0]", "of the 2 of its source"),
        ("offsets: [10, 20]", "offsets: [10]", "an offset for each id"),
        ('weights { feature: "pair" }', 'weights { feature: "doubled" }', "is neither a dense"),
        ('weights { feature: "pair" }', "", "needs ids and weights"),
        ("length: 2 fill_id", "fill_id", "need a length"),
        ("length: 2 ids { graph", "length: 3 ids { graph", "must have the shape [any, 3]"),
        ('"twice"', '"thrice"', 'no output "thrice"'),
        ('id_graph { file: "ids.onnx" }', "", "has no id_graph"),
        ('name: "t" }', 'name: "t" id_map { buckets { bounds: [0, 51] } } }', "id_map|buckets"),
    ],
)
def test_a_wrong_config_is_refused(tmp_path, old, new, words):
    result = run("sparch", "inspect", write_model(tmp_path / "m", CONFIG.replace(old, new)))
    assert result.returncode == 1
    assert any(each in result.stderr for each in words.split("|")), result.stderr


@pytest.mark.parametrize(
    "versions",
    [
        f'ir_version: {onnx.IR_VERSION + 5}, opset_import: ["": 18]',
        f'ir_version: 10, opset_import: ["": {onnx.defs.onnx_opset_version() + 5}]',
    ],
)
def test_a_graph_of_a_newer_onnx_names_the_versions(tmp_path, versions):
    result = run("sparch", "inspect", write_model(tmp_path / "m", versions=versions))
    assert "ir_version=10 and opset 18 to 23" in result.stderr
