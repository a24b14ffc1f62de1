import json
import subprocess
import sys

import pytest
import torch
import torchrec
import xxhash
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from google.protobuf import text_format
from programs import ENVIRONMENT, ROOT
from programs import sparch as tool
from ranks import run_ranks
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec_models import ROWS, Holder, bags, id_maps, sequences, table
from train_sharded_model import TABLES, model_and_sharder

import sparch
from sparch._protos import enum_of, message

UNKNOWN = "OPTIMIZER_UNKNOWN"
KEPT = ["sgd", "rowwise", "adagrad"]


def config_of(folder):
    return text_format.Parse((folder / "model.pbtxt").read_text(), message("ModelConfig")())


def tables_of(folder):
    return {entry.name: entry for entry in config_of(folder).tables}


def optimizers_of(folder):
    return {name: enum_of(entry, "optimizer") for name, entry in tables_of(folder).items()}


def rows_of(folder, name):
    return load_file(folder / "tables.safetensors")[tables_of(folder)[name].tensor]


def state_of(folder, name):
    offset = tables_of(folder)[name].state_offset
    return rows_of(folder, name).view(torch.uint8)[:, offset:].contiguous().view(torch.float32)


def write_config(folder, fields):
    path = folder.with_name("model.pbtxt")
    path.write_text(
        f"format_version: 1 tables {{ name: 't' {fields} }}"
        "collections { name: 'c' lookups { feature: 'f' table: 't' } }"
    )
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A real checkpoint, and by table FBGEMM's own optimizer, weights and state."""
    folder = tmp_path_factory.mktemp("trained")
    run_ranks(ROOT / "tests/support/train_sharded_model.py", folder)
    optimizers = {}
    weights = {name: torch.zeros(ROWS, dim) for name, (dim, _) in TABLES.items()}
    states = {"rowwise": torch.zeros(ROWS, 1), "adagrad": torch.zeros_like(weights["adagrad"])}
    for path in folder.glob("fbgemm*"):
        for name, (row, column), optimizer, shard, parts in torch.load(path):
            box = slice(row, row + len(shard)), slice(column, column + shard.shape[1])
            optimizers[name], weights[name][box] = optimizer, shard
            if name in states:
                states[name][box] = parts[0].view(len(shard), -1)
    assert all(state.count_nonzero() > state.numel() / 2 for state in states.values())
    return folder / "checkpoint", optimizers, weights, states


def export_trained(trained, folder, **options):
    model, sharder = model_and_sharder()
    return sparch.export(model, folder, checkpoint=trained[0], fused_params=sharder, **options)


def test_a_weights_own_optimizer_wins_as_in_torchrec(trained, folder):
    export_trained(trained, folder)
    assert optimizers_of(folder) == {n: o.removeprefix("EXACT_") for n, o in trained[1].items()}
    assert set(optimizers_of(folder).values()) == {"SGD", "ROWWISE_ADAGRAD", "ADAGRAD"}
    for name, entry in tables_of(folder).items():
        assert (entry.state_offset, entry.source) == (0, f"sparse.embedding_bags.{name}.weight")
        assert torch.equal(rows_of(folder, name), trained[2][name])


@pytest.mark.parametrize("quantize", [None, "fp16", "fp8", "int8", "int2"])
def test_rows_carry_the_state_that_fbgemm_trained(quantize, trained, folder, monkeypatch):
    monkeypatch.setattr("sparch._export.tables.CHUNK_VALUES", 56)
    bare = folder.with_name("bare")
    report = export_trained(trained, folder, keep_optimizer_state=KEPT, quantize=quantize)
    assert report.table_bytes == export_trained(trained, bare, quantize=quantize).table_bytes
    assert report.state_bytes == sum(state.nbytes for state in trained[3].values())
    assert (folder / "golden.binpb").read_bytes() == (bare / "golden.binpb").read_bytes()
    assert tables_of(folder)["sgd"] == tables_of(bare)["sgd"]
    for name, state in trained[3].items():
        wide, narrow = rows_of(folder, name), rows_of(bare, name)
        assert torch.equal(wide[:, : narrow.shape[1]], narrow)
        assert torch.equal(state_of(folder, name), state)
        block = xxhash.xxh3_128_digest(wide.numpy().tobytes())
        assert tables_of(folder)[name].checksum == xxhash.xxh3_128_hexdigest(block)


def test_rowwise_state_of_column_shards_is_refused(trained, folder):
    with pytest.raises(sparch.ExportError, match=r"table 'columns': .*\(100,\).*column shards"):
        export_trained(trained, folder, keep_optimizer_state=True)
    assert not folder.exists()


def test_the_tool_plans_reads_and_verifies_rows_with_state(trained, folder):
    export_trained(trained, folder, keep_optimizer_state=KEPT, optimizer={"columns": "unknown"})
    assert "WRONG" not in tool("verify", folder)
    _, _, weights, states = trained
    plan = {entry["name"]: entry for entry in json.loads(tool("plan", folder, "--json"))["tables"]}
    assert {name: entry["weight_bytes"] for name, entry in plan.items()} == {
        name: rows.nbytes for name, rows in weights.items()
    }
    assert {name: entry["optimizer_bytes"] for name, entry in plan.items()} == {
        "sgd": 0,
        "columns": None,
        **{name: state.nbytes for name, state in states.items()},
    }
    ids = [3, 0, ROWS - 1]
    for name in states:
        for part, expected in (("weights", weights), ("state", states)):
            printed = tool("rows", folder, "--table", name, "--part", part, *ids)
            lines = [json.loads(line) for line in printed.splitlines()]
            assert [line["id"] for line in lines] == ids
            assert torch.equal(torch.tensor([line[part] for line in lines]), expected[name][ids])


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (torch.optim.SGD, "SGD"),
        (torch.optim.Adagrad, "ADAGRAD"),
        (torch.optim.Adam, "ADAM"),
        (torchrec.optim.SGD, "SGD"),
        (torchrec.optim.RowWiseAdagrad, "ROWWISE_ADAGRAD"),
        (torchrec.optim.Adagrad, "ADAGRAD"),
        (torchrec.optim.Adam, "ADAM"),
        (torchrec.optim.LarsSGD, UNKNOWN),
        (torchrec.optim.PartialRowWiseAdam, UNKNOWN),
        (type("SGD", (torch.optim.SGD,), {"__module__": "mine"}), UNKNOWN),
    ],
)
def test_optimizer_classes(kind, expected, folder):
    module = bags()
    weights = [module.embedding_bags[name].weight for name in "ac"]
    apply_optimizer_in_backward(kind, weights, {"lr": 0.1})
    fused_params = {"optimizer": EmbOptimType.EXACT_SGD}
    sparch.export(module, folder, fused_params=fused_params, optimizer={"c": "adam"})
    assert optimizers_of(folder) == {"a": expected, "b": "SGD", "c": "ADAM"}


@pytest.mark.parametrize(
    ("fused_params", "expected"),
    [
        (None, UNKNOWN),
        ({"learning_rate": 0.1}, UNKNOWN),
        ({"optimizer": EmbOptimType.ADAM}, "ADAM"),
        ({"optimizer": EmbOptimType.EXACT_ADAGRAD}, "ADAGRAD"),
        ({"optimizer": EmbOptimType.LAMB}, UNKNOWN),
        (
            {
                "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
                "weight_decay_mode": WeightDecayMode.COUNTER,
            },
            UNKNOWN,
        ),
    ],
)
def test_fused_params_apply_to_torchrec_modules(fused_params, expected, folder):
    model = Holder(sparse=bags(), plain=torch.nn.Embedding(5, 4))
    sparch.export(model, folder, fused_params=fused_params)
    assert optimizers_of(folder) == dict.fromkeys("abc", expected) | {"plain": UNKNOWN}


def test_each_sharder_applies_to_its_kind_of_module(folder):
    model = Holder(pooled=torchrec.EmbeddingBagCollection([table("p", ["p"])]), other=sequences())
    sharders = [
        EmbeddingBagCollectionSharder(fused_params={"optimizer": EmbOptimType.ADAM}),
        EmbeddingCollectionSharder(fused_params={"optimizer": EmbOptimType.EXACT_SGD}),
    ]
    sparch.export(model, folder, fused_params=sharders)
    assert optimizers_of(folder) == {"p": "ADAM", "a": "SGD", "b": "SGD"}


@pytest.mark.parametrize(
    ("kind", "name", "parts"),
    [
        (torch.optim.Adam, "adam", ["exp_avg", "exp_avg_sq"]),
        (torch.optim.Adagrad, "adagrad", ["sum"]),
        (torchrec.optim.RowWiseAdagrad, "rowwise_adagrad", ["sum"]),
    ],
)
@pytest.mark.parametrize(
    ("quantize", "weight_bytes", "offset"), [(None, 20, 32), ("bf16", 10, 16), ("int8", 9, 12)]
)
def test_unfused_state_follows_padding(kind, name, parts, quantize, weight_bytes, offset, folder):
    model = Holder(t=torch.nn.Embedding(7, 5))
    optimizer = kind(model.parameters())
    model.t(torch.arange(7)).square().sum().backward()
    optimizer.step()
    sparch.export(
        model,
        folder,
        quantize=quantize,
        optimizer=name,
        keep_optimizer_state=True,
        optimizer_checkpoint=get_optimizer_state_dict(model, optimizer),
    )
    assert (tables_of(folder)["t"].dim, tables_of(folder)["t"].state_offset) == (5, offset)
    assert not rows_of(folder, "t").view(torch.uint8)[:, weight_bytes:offset].any()
    state = optimizer.state[model.t.weight]
    assert torch.equal(state_of(folder, "t"), torch.hstack([state[part] for part in parts]))


def test_fused_adam_state_of_a_part_of_the_model(folder):
    module, key = torchrec.EmbeddingBagCollection([table("t", ["f"])]), "embedding_bags.t.weight"
    moments = {"t.momentum1": torch.rand(ROWS, 16), "t.exp_avg_sq": torch.rand(ROWS, 16)}
    checkpoint = {
        "run": {"tower": module.state_dict(), key: torch.rand(ROWS, 16)},
        "optim": {"state": {f"tower.{key}": moments, key: {n: m + 1 for n, m in moments.items()}}},
    }
    options = {"checkpoint_prefix": "run.tower", "optimizer": "adam", "keep_optimizer_state": True}
    sparch.export(module, folder, checkpoint=checkpoint, **options)
    assert torch.equal(state_of(folder, "t"), torch.hstack(list(moments.values())))
    assert tables_of(folder)["t"].source == key
    del checkpoint["optim"]["state"][f"tower.{key}"]
    with pytest.raises(sparch.ExportError, match="no ADAM state"):
        sparch.export(module, folder.with_name("other"), checkpoint=checkpoint, **options)


@pytest.mark.parametrize(
    ("optimizer", "shapes", "error"),
    [
        (None, {"sum": (7, 4)}, "its optimizer is unknown"),
        ("adagrad", {}, "no ADAGRAD state"),
        ("adam", {"exp_avg": (7, 4)}, "no ADAM state"),
        ("adagrad", {"sum": (7,)}, r"is \(7, 4\) in floats"),
        ("rowwise_adagrad", {"sum": (6,)}, r"is \(7,\) in floats"),
        ("adagrad", {"sum": (7, 4), "t.momentum1": (7, 4)}, "could be any of"),
        ("adagrad", {"t.momentum1": (7, 4), "t.exp_avg_sq": (7, 4)}, "declared ADAGRAD"),
    ],
)
def test_bad_state_is_refused(optimizer, shapes, error, folder):
    model = Holder(t=torch.nn.Embedding(7, 4))
    state = {f"state.t.weight.{part}": torch.rand(shape) for part, shape in shapes.items()}
    options = {"checkpoint": model.state_dict() | state, "keep_optimizer_state": True}
    with pytest.raises(sparch.ExportError, match=f"table 't': .*{error}"):
        sparch.export(model, folder, optimizer=optimizer, **options)


@pytest.mark.parametrize(("optimizer", "values"), [("ROWWISE_ADAGRAD", 1), (UNKNOWN, 2)])
def test_state_inside_the_source_rows_is_kept_or_dropped(optimizer, values, folder):
    weights, state = torch.rand(7, 6).half(), torch.rand(7, 2)
    source = {"t": torch.hstack([weights, torch.ones(7, 2).half(), state.view(torch.float16)])}
    config = write_config(folder, f"dim: 6 state_offset: 16 optimizer: {optimizer}")
    sparch.export_checkpoint(source, config, folder)
    assert tables_of(folder)["t"].state_offset == 0
    assert torch.equal(rows_of(folder, "t"), weights)
    kept = folder.with_name("kept")
    sparch.export_checkpoint(source, config, kept, quantize="int4", keep_optimizer_state=True)
    assert tables_of(kept)["t"].state_offset == 8
    assert torch.equal(state_of(kept, "t"), state[:, :values])


def test_the_command_keeps_state_and_passes_fields_through(folder):
    fields = """tensor: "t.weight" optimizer: ADAGRAD cache_bytes: 4096
        shards { columns: 4 placement: GPU gpu: 1 } shards { columns: 4 placement: SSD }"""
    weights, states, state = folder.with_name("w"), folder.with_name("s"), torch.rand(7, 8)
    save_file({"model.t.weight": torch.rand(7, 8)}, weights)
    torch.save({"state": {"t.weight": {"sum": state}}}, states)
    command = [sys.executable, "-m", "sparch._export.command", weights]
    command += [write_config(folder, fields), folder, "--optimizer-checkpoint", states]
    subprocess.run([*command, "--keep-optimizer-state-of", "t"], env=ENVIRONMENT, check=True)
    given, written = text_format.Parse(fields, message("TableConfig")()), tables_of(folder)["t"]
    for field in ("optimizer", "cache_bytes", "shards"):
        assert getattr(written, field) == getattr(given, field)
    assert written.source == "t.weight"
    assert torch.equal(state_of(folder, "t"), state)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ("store { rows: 7 }", "store"),
        ("mutable: true shards { columns: 8 placement: REDIS }", "mutable"),
        ("state_offset: 16", "dim"),
        ("dim: 4 state_offset: 16 optimizer: ADAM", "do not fit"),
    ],
)
def test_bad_configs_are_refused(fields, error, folder):
    source, config = {"t": torch.rand(7, 8)}, write_config(folder, fields)
    with pytest.raises(sparch.ExportError, match=f"table 't': .*{error}"):
        sparch.export_checkpoint(source, config, folder, keep_optimizer_state="state_" in fields)


def test_placement_options(folder):
    options = {"mutable": ["b"], "mean_length": {"tags": 2.5}, "usual_candidates": 100}
    sparch.export(bags(), folder, placement={"a": "ssd", "b": "gpu"}, **options)
    config = config_of(folder)
    placed = [(enum_of(entry, "placement"), entry.mutable) for entry in config.tables]
    assert placed == [("SSD", False), ("GPU", True), ("AUTO", False)]
    lookups = [x for x in config.collections[0].lookups if x.HasField("mean_length")]
    assert [(x.feature, x.mean_length) for x in lookups] == [("tags", 2.5)]
    assert config.usual_candidates == 100


@pytest.mark.parametrize(
    "options",
    [
        {"mutable": True, "placement": {"b": "ssd"}},
        {"mutable": ["a"], "placement": "redis"},
        {"mutable": ["z"]},
        {"placement": "disk"},
        {"mean_length": float("nan")},
        {"usual_candidates": 0},
        {"optimizer": "lamb"},
        {"fused_params": "adam"},
        {"keep_optimizer_state": ["z"]},
        {"optimizer_checkpoint": {}},
    ],
)
def test_bad_options_are_refused(options, folder):
    with pytest.raises(sparch.ExportError, match=next(iter(options))):
        sparch.export(bags(), folder, **options)


def test_id_maps_name_their_sources(folder):
    configs = [table("t", ["f"])]
    inner = torchrec.EmbeddingBagCollection(configs)
    model = Holder(sparse=ManagedCollisionEmbeddingBagCollection(inner, id_maps(configs)))
    state = model.state_dict()
    sparch.export(model, folder, checkpoint={"model": state})
    entry, written = tables_of(folder)["t"], load_file(folder / "tables.safetensors")
    for part in (entry, entry.id_map.ids, entry.id_map.rows):
        assert torch.equal(written[part.tensor], state[part.source])
