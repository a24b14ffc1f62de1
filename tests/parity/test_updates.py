"""Updates made from TorchRec models as they train, published, and served."""

import codecs
import contextlib
import copy
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from heads import needs_onnx_runtime
from loopback import wait_until
from programs import ENVIRONMENT, run, serve
from programs import sparch as tool
from safetensors.torch import load_file, save_file
from torch import nn
from torchrec.models.dlrm import DLRM
from torchrec.modules import feature_processor_, mc_modules
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec_models import ROWS, Holder, assert_same, bags, batch, quantised, served, table

import sparch
from sparch._export.writer import staged

WAYS = ["checkpoints", "batches", "ids"]
RAW_IDS = torch.arange(-100, 100) * 2**55 + 7


@pytest.fixture
def path(tmp_path):
    return tmp_path / "update.safetensors"


def state_of(module):
    return copy.deepcopy(module.state_dict())


def train(module, batches):
    """Towards 0.5, so that rows stay as small as `assert_same` needs."""
    optimizer = torch.optim.SGD(module.train().parameters(), 0.02)
    for features in batches:
        optimizer.zero_grad()
        pooled = module(features)
        pooled = pooled[0] if isinstance(pooled, tuple) else pooled
        (pooled.values() - 0.5).abs().sum().backward()
        optimizer.step()
    assert all(weights.abs().max() < 3 for weights in module.eval().parameters())
    return batches


def some_batches(first, count=2):
    """Of twelve ids, so that most rows stay as they are."""
    return [batch(ids=torch.arange(first, first + 12), seed=first + i) for i in range(count)]


def make_update(way, folder, old, module, batches, path):
    if way == "checkpoints":
        return sparch.update_from_checkpoints(folder, old, module.state_dict(), path)
    if way == "ids":
        batches = {
            config.name: torch.cat([b[f].values() for b in batches for f in config.feature_names])
            for config in getattr(module, "_embedding_module", module).embedding_bag_configs()
        }
    return sparch.update_from_module(folder, module, batches, path)


def publish(folder, path, remote=None):
    sequence = int(tool("update", folder, path).split()[2])
    if remote:
        name = folder.name
        wait_until(
            lambda: (
                remote.client.predict(name, None, {"tags": []}, outputs="tags").sequence == sequence
            )
        )


def each_of(ids):
    """A row for each id, in every feature."""
    lengths = torch.ones(3 * len(ids), dtype=torch.int64)
    return torchrec.KeyedJaggedTensor(["user", "item", "tags"], ids.repeat(3), lengths=lengths)


def assert_equal(remote, module, ids):
    """A bag of one float row is not rounded."""
    expected = module(each_of(ids))
    expected = expected[0] if isinstance(expected, tuple) else expected
    torch.testing.assert_close(dict(remote(each_of(ids))), expected.to_dict(), rtol=0, atol=0)


def assert_as_exported(folder, module, **options):
    """A snapshot has the very bytes of a new export."""
    snapshot, fresh = folder.with_name("snapshot"), folder.with_name("fresh")
    tool("snapshot", folder, snapshot)
    sparch.export(module, fresh, **options)
    for name in "abc":
        actual, expected = (
            tool("rows", each, "--table", name, "--hex", *range(ROWS)) for each in (snapshot, fresh)
        )
        assert actual == expected


@pytest.mark.parametrize("way", WAYS)
def test_a_server_follows_a_float_model(way, folder, path, monkeypatch):
    monkeypatch.setattr("sparch._export.tables.CHUNK_VALUES", 56)
    module = bags()
    sparch.export(module, folder, mutable=True, request_only=["user"])
    with served(folder) as remote:
        for first in (0, 8, 38):
            old = state_of(module)
            batches = train(module, some_batches(first))
            report = make_update(way, folder, old, module, batches, path)
            assert report.rows == dict.fromkeys("abc", 12)
            assert report.file_bytes == path.stat().st_size
            publish(folder, path, remote)
            assert_equal(remote, module, torch.arange(ROWS))


@pytest.mark.parametrize("way", ["checkpoints", "batches"])
@pytest.mark.parametrize("quantize", ["int8", "int4", "fp8", "bf16"])
def test_float_rows_are_quantised_as_in_an_export(quantize, way, folder, path):
    module = bags()
    sparch.export(module, folder, mutable=True, quantize=quantize)
    with served(folder) as remote:
        for first in (0, 8):
            old = state_of(module)
            make_update(way, folder, old, module, train(module, some_batches(first)), path)
            publish(folder, path, remote)
        if quantize == "int8":
            assert_same(remote(batch()), quantised(module, torch.qint8)(batch()))
    assert_as_exported(folder, module, quantize=quantize)


@pytest.mark.parametrize("way", ["checkpoints", "batches"])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint4x2, torch.float16])
def test_quantised_modules(dtype, split, way, folder, path):
    module = bags()
    old = quantised(module, dtype, split)
    sparch.export(old, folder, mutable=True)
    batches = train(module, some_batches(5))
    new = quantised(module, dtype, split)
    report = make_update(way, folder, old.state_dict(), new, batches, path)
    assert report.rows == dict.fromkeys("abc", 12)
    publish(folder, path)
    with served(folder) as remote:
        assert_same(remote(batch()), new(batch()))
    assert_as_exported(folder, new)


def managed(interval, policy=mc_modules.LRU_EvictionPolicy):
    configs = [table("a", ["user", "item"], rows=20), table("b", ["tags"], rows=20)]
    maps = {
        config.name: mc_modules.MCHManagedCollisionModule(
            20, torch.device("cpu"), policy(), interval
        )
        for config in configs
    }
    return ManagedCollisionEmbeddingBagCollection(
        torchrec.EmbeddingBagCollection(configs),
        mc_modules.ManagedCollisionCollection(maps, configs),
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("interval", [1, 3])
def test_ids_are_admitted_and_evicted_as_in_the_module(interval, way, folder, path):
    """With an interval of 3, an id can get its row after the update that had its batch."""
    module, probes = managed(interval), torch.cat([RAW_IDS, torch.tensor([2**63 - 1])])
    train(module, [batch(ids=RAW_IDS[:6], seed=seed) for seed in range(3)])
    sparch.export(module, folder, mutable=True)

    def follow(folder, firsts):
        evicted = 0
        with served(folder) as remote:
            assert_equal(remote, module, probes)
            for first in firsts:
                old, pool = state_of(module), RAW_IDS[first : first + 9]
                batches = train(module, [batch(ids=pool, seed=first + i) for i in range(2)])
                report = make_update(way, folder, old, module, batches, path)
                evicted += sum(report.evicted.values())
                publish(folder, path, remote)
                assert_equal(remote, module, probes)
        assert evicted > 10

    # The first ids come back after they have lost their rows, and then go again.
    follow(folder, [4, 30, 60, 90, 0, 120, 150, 180])
    tool("snapshot", folder, folder.with_name("snapshot"))
    follow(folder.with_name("snapshot"), [10, 40, 70])


def test_a_row_is_sent_when_it_goes_to_an_id_of_earlier_batches(folder, path):
    """Id 1 trains its row, and then loses it to an id that the update is not told of."""
    module = managed(3, mc_modules.LFU_EvictionPolicy)
    known, newcomers = torch.arange(1, 20), torch.arange(100, 119)
    with torch.no_grad():
        # The first batch sizes the module's history.
        for ids in (torch.ones(80).long() * 2, known, known, newcomers.repeat(9)):
            module(each_of(ids))
    sparch.export(module.eval(), folder, mutable=True)
    batches = train(module, [each_of(known[:1])] * 2)
    sparch.update_from_module(folder, module, batches, path)
    assert 1 in load_file(path)["a.evict_ids"]
    publish(folder, path)
    with served(folder) as remote:
        assert_equal(remote, module, torch.cat([known, newcomers]))


def test_a_gap_in_the_log_hides_the_id_map(folder, path):
    module = managed(1)
    sparch.export(module.eval(), folder, mutable=True)
    for seed in range(2):
        batches = train(module, [batch(ids=RAW_IDS, seed=seed)])
        sparch.update_from_module(folder, module, batches[0], path)
        publish(folder, path)
    (folder / "updates/1.safetensors").unlink()
    with pytest.raises(sparch.ExportError, match=r"1\.safetensors is missing"):
        sparch.update_from_module(folder, module, batches, path)


def test_no_update_is_made_for_a_damaged_log(folder, path):
    sparch.export(module := bags(), folder, mutable=True)
    sparch.update_from_module(folder, module, batch(), path)
    for _ in range(3):
        publish(folder, path)
    second = folder / "updates/2.safetensors"
    second.write_bytes(second.read_bytes()[:-1])
    with pytest.raises(sparch.ExportError, match=r"2\.safetensors is damaged"):
        sparch.update_from_module(folder, module, batch(), path)


def test_a_byte_order_mark_keeps_old_and_new_updates_valid(folder, path):
    sparch.export(module := bags(), folder, mutable=True)
    config = folder / "model.pbtxt"
    text = config.read_bytes()
    for start in (b"", codecs.BOM_UTF8, b""):
        config.write_bytes(start + text)
        sparch.update_from_module(folder, module, train(module, some_batches(0)), path)
        publish(folder, path)
        with served(folder) as remote:
            assert_equal(remote, module, torch.arange(ROWS))


def test_a_rename_that_reports_failure_after_succeeding_counts(folder, path, monkeypatch):
    """NFS is simulated: the rename is made, and then fails as it does when the reply is lost."""
    replace, lost = Path.replace, []

    def lose_reply(source, target):
        lost.append(replace(source, target))
        raise FileNotFoundError(source)

    monkeypatch.setattr(Path, "replace", lose_reply)
    sparch.export(module := bags(), folder, mutable=True)
    sparch.update_from_module(folder, module, batch(), path)
    publish(folder, path)
    assert lost == [folder, path]
    monkeypatch.setattr(Path, "replace", lambda source, _: replace(source, folder / "no/such"))
    with pytest.raises(FileNotFoundError):
        sparch.update_from_module(folder, module, batch(), path)


KILLED_EXPORT = """
import os, pathlib, signal, sys
from sparch._export.writer import staged
with staged(pathlib.Path(sys.argv[1])) as staging:
    staging.mkdir()
    (staging / "tables.safetensors").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_an_export_removes_what_a_killed_one_left_but_not_what_a_running_one_has(folder):
    folder.mkdir()
    command = sys.executable, "-c", KILLED_EXPORT, folder
    assert subprocess.call(command, env=ENVIRONMENT) == -signal.SIGKILL
    with contextlib.ExitStack() as running:
        (staging := running.enter_context(staged(folder))).mkdir()
        (staging / "tables.safetensors").touch()
        sparch.export(bags(), folder)
        assert set(folder.parent.iterdir()) == {folder, staging.parent}
        with pytest.raises(OSError, match="not empty"):
            running.close()
    tool("verify", folder)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_checkpoints_of_every_kind(folder, path):
    module = bags()
    sparch.export(module, folder, mutable=True)
    old = state_of(module)
    train(module, some_batches(20))
    sparch.update_from_checkpoints(folder, old, module.state_dict(), path)
    expected = path.read_bytes()
    for name, state in (("old", old), ("new", module.state_dict())):
        torch.save({"model": state}, folder.with_name(f"{name}.torch"))
        save_file(state, folder.with_name(f"{name}.safetensors"))
        dcp.save(state, checkpoint_id=folder.with_name(f"{name}.dcp"))
    for kinds in (("torch", "safetensors"), ("safetensors", "dcp"), ("dcp", "torch")):
        files = folder.with_name(f"old.{kinds[0]}"), folder.with_name(f"new.{kinds[1]}")
        sparch.update_from_checkpoints(folder, *files, path)
        assert path.read_bytes() == expected
    nested = {"tower": old}, {"tower": module.state_dict()}
    sparch.update_from_checkpoints(folder, *nested, path, checkpoint_prefix="tower")
    assert path.read_bytes() == expected


def test_checkpoints_whose_rows_end_in_state(folder, path):
    old, config = torch.rand(ROWS, 12), folder.with_name("model.pbtxt")
    config.write_text(
        "format_version: 1 collections { name: 'c' lookups { feature: 'f' table: 't' } } "
        "tables { name: 't' dim: 8 optimizer: ROWWISE_ADAGRAD state_offset: 32 mutable: true }"
    )
    sparch.export_checkpoint({"t": old}, config, folder)
    new = old.clone()
    new[3] += 1
    new[4, 8] += 1
    assert sparch.update_from_checkpoints(folder, {"t": old}, {"t": new}, path).rows == {"t": 1}
    publish(folder, path)
    row = json.loads(tool("rows", folder, "--table", "t", 3))["weights"]
    assert torch.equal(torch.tensor(row), new[3, :8])


def test_what_is_not_mutable_is_not_dropped_silently(folder, path):
    positions = feature_processor_.PositionWeightedModuleCollection({"tags": 20})
    module = FeatureProcessedEmbeddingBagCollection(bags(weighted=True), positions)
    sparch.export(module, folder, mutable=["a"])
    old, new = state_of(module), state_of(module)
    changed = [key for key in new if ".b." not in key]
    for key in changed:
        new[key][-1] += 1
    with pytest.warns(UserWarning, match=r"c\.weight.*position_weights\.tags"):
        report = sparch.update_from_checkpoints(folder, old, new, path)
    assert report.rows == {"a": 1}
    assert set(report.left_out) == {key for key in changed if ".a." not in key}
    assert "left out" in str(report)
    assert list(sparch.update_from_module(folder, module, batch(), path).rows) == ["a"]
    with pytest.raises(sparch.ExportError, match=r"mutable table: \['c'\]"):
        sparch.update_from_module(folder, module, {"c": [1]}, path)


@pytest.mark.parametrize(
    ("options", "ids", "rows"),
    [
        ({}, {7, 3}, [3, 7]),
        ({"out_of_range": "modulo"}, [3, ROWS + 3, -1], [3, ROWS - 1]),
        ({"out_of_range": "row_zero"}, [3, ROWS], [0, 3]),
        ({"out_of_range": "skip"}, [3, ROWS, -1], [3]),
        ({"padding_id": -1, "default_id": 9}, [[3, -1]], [3, 9]),
    ],
)
def test_ids_mean_what_they_do_to_a_server(options, ids, rows, folder, path):
    module = Holder(f=nn.EmbeddingBag(ROWS, 5))
    sparch.export(module, folder, mutable=True, **options)
    sparch.update_from_module(folder, module, {"f": ids}, path)
    update = load_file(path)
    assert update["f.ids"].tolist() == rows
    assert torch.equal(update["f.rows"], module.f.weight[rows])


@needs_onnx_runtime
def test_a_new_head_comes_with_its_rows(folder, path):
    names = ["user", "item", "tags"]
    tables = torchrec.EmbeddingBagCollection([table(name, [name], 8) for name in names])
    model, dense, features = (
        DLRM(tables, 5, [16, 8], [16, 1]),
        torch.randn(ROWS, 5),
        each_of(torch.arange(ROWS)),
    )
    sparch.export(model, folder, example_inputs=(dense, features), mutable=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (model(dense, features) - 1).square().mean().backward()
        optimizer.step()
    fresh = folder.with_name("fresh")
    sparch.export(model, fresh, example_inputs=(dense, features))
    report = sparch.update_from_module(folder, model, {}, path, head=fresh / "head.onnx")
    assert (report.head, report.rows) == (True, {})
    sparch.update_from_module(folder, model, features, path, head=fresh)

    with serve("--model", folder) as server, sparch.Client(server.target) as client:

        def predict():
            return client.predict(
                "model", None, [features, {"dense_features": sparch.Dense(dense)}]
            )

        publish(folder, path)
        wait_until(lambda: predict().sequence == 1)
        torch.testing.assert_close(torch.tensor(predict()["score"]), model(dense, features))

    config = fresh / "model.pbtxt"
    config.write_text(
        config.read_text().replace("dense_features {", "dense_features { request_only: true")
    )
    with pytest.raises(sparch.ExportError, match="'dense_features' is request-only in just one"):
        sparch.update_from_module(folder, model, {}, path, head=fresh)
    config.write_text(config.read_text().replace('keys: "user"', 'keys: "item"'))
    with pytest.raises(sparch.ExportError, match="has other keys"):
        sparch.update_from_module(folder, model, {}, path, head=fresh)


def test_an_update_is_for_one_base(folder, path):
    module, other = bags(), folder.with_name("other")
    sparch.export(module, folder, mutable=True)
    sparch.export(bags(), other, mutable=True)
    sparch.update_from_module(folder, module, batch(), path)
    result = run("sparch", "update", other, path)
    assert result.returncode != 0
    assert "made for the base model" in result.stderr


def test_a_model_without_a_mutable_table_takes_none(folder, path):
    sparch.export(module := bags(), folder)
    with pytest.raises(sparch.ExportError, match="no mutable table"):
        sparch.update_from_module(folder, module, batch(), path)
    with served(folder) as remote:
        assert remote.client.predict("model", None, {"tags": [1]}, outputs="tags").sequence is None


def test_refusals_name_the_cause_and_leave_the_file(folder, path, monkeypatch):
    module, key = bags(), "embedding_bags.b.weight"
    sparch.export(module, folder, mutable=True, quantize={"a": "int8"})
    old = state_of(module)
    path.write_text("the last one")

    def refused(cause, changes=None, ids=None, of=module, to=path, **options):
        with pytest.raises(sparch.ExportError, match=cause):
            (
                sparch.update_from_checkpoints(folder, old, old | changes, to, **options)
                if ids is None
                else sparch.update_from_module(folder, of, ids, to, **options)
            )
        assert path.read_text() == "the last one"
        assert set(path.parent.iterdir()) == {folder, path}

    def with_row(key, value):
        return {key: old[key].index_fill(0, torch.tensor([41]), value)}

    refused("nothing changed", {})
    refused("nothing changed", ids=[])
    refused("'b': it is 50 x 8", {key: old[key][1:]})
    refused("'b': it is 50 x 8", {key: old[key].repeat(1, 2)})
    refused("'b': it was FP32", {key: old[key].half()})
    refused("'b': row 41 is not finite", with_row(key, torch.nan))
    refused("'a': row 41 .* too large for INT8", with_row("embedding_bags.a.weight", 1e9))
    refused("no tensor embedding_bags.b.weight", {key: None})
    refused("no head to replace", {}, head=path)
    refused("elsewhere", {}, to=folder / "updates/1.safetensors")
    refused("id 50 is out of range for its 50 rows", ids={"a": [1, 50]})
    refused("not a 64-bit integer", ids={"a": [1.5]})
    refused("dict by table", ids=torch.tensor([1]))
    refused("dim 16 in INT4", ids=batch(), of=quantised(module, torch.quint4x2))
    monkeypatch.setattr("sparch._export.update_file.MAX_BYTES", 100)
    refused("1 GiB", {key: old[key] + 1})
    refused("1 GiB", ids={"b": [1]})
