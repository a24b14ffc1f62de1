import os
import shutil
import subprocess
import sys

import pytest
import torch
from programs import ENVIRONMENT, ROOT
from ranks import run_ranks
from safetensors.torch import save_file
from torchrec_models import Holder, assert_same, bags, batch, quantised, served

import sparch


@pytest.fixture(scope="module")
def trained():
    model = Holder(sparse=bags())
    model.sparse.embedding_bags["b"].weight.data[[0, 49]] = 2
    return model


@pytest.fixture(scope="module")
def checkpoints(trained, tmp_path_factory):
    folder, state = tmp_path_factory.mktemp("checkpoints"), trained.state_dict()
    torch.save(state, folder / "torch")
    save_file(state, folder / "safetensors")
    script = ROOT / "tests/support/write_sharded_checkpoint.py"
    run_ranks(script, folder / "torch", folder / "sharded")
    assert len(list((folder / "sharded").glob("*.distcp"))) == 2
    return {"state_dict": {"model": state}} | {path.name: path for path in folder.iterdir()}


def on_meta():
    return Holder(sparse=bags(device=torch.device("meta")))


@pytest.mark.parametrize("kind", ["state_dict", "torch", "safetensors", "sharded"])
def test_a_meta_module_takes_its_weights_from_a_checkpoint(kind, checkpoints, trained, folder):
    report = sparch.export(on_meta(), folder, checkpoint=checkpoints[kind], request_only=["user"])
    assert not torch.distributed.is_initialized()
    live = sparch.export(trained, folder.with_name("live"), request_only=["user"])
    assert report.fingerprint == live.fingerprint
    with served(folder) as remote:
        assert_same(remote(batch()), trained.sparse(batch()))


def test_split_scales_come_from_a_checkpoint_too(folder):
    module = quantised(bags(), torch.quint4x2, split=True)
    sparch.export(
        quantised(bags(device=torch.device("meta")), torch.quint4x2, split=True),
        folder,
        checkpoint=module.state_dict(),
    )
    with served(folder) as remote:
        assert_same(remote(batch()), module(batch()))


def test_like_named_modules_do_not_stand_in_for_each_other(folder):
    model = Holder(item=torch.nn.Embedding(5, 4), tower=Holder(item=torch.nn.Embedding(5, 4)))
    with pytest.raises(sparch.ExportError, match="no tensor item"):
        sparch.export(model, folder, checkpoint={"tower.item.weight": model.tower.item.weight})
    nested = sparch.export(model, folder, checkpoint={"model": model.state_dict()})
    assert nested.fingerprint == sparch.export(model, folder.with_name("live")).fingerprint


@pytest.mark.parametrize("split", [False, True])
def test_packed_rows_of_another_format_are_refused(split, folder):
    int8 = quantised(bags(), torch.qint8, split).state_dict()
    with pytest.raises(sparch.ExportError, match="in INT4, but"):
        sparch.export(quantised(bags(), torch.quint4x2, split), folder, checkpoint=int8)


def test_the_command_and_a_mean_across_row_shards(checkpoints, folder):
    config = folder.with_name("model.pbtxt")
    text = """format_version: 1
        tables { name: "b" tensor: "embedding_bags.b.weight" }
        collections {
          name: "c"
          lookups { feature: "f" table: "b" pooling: MEAN key: "mean" }
          lookups { feature: "f" table: "b" key: "sum" }
        }"""
    config.write_text(text, encoding="utf-8-sig", newline="\r\n")
    command = [
        sys.executable,
        "-m",
        "sparch._export.command",
        checkpoints["sharded"],
        config,
        folder,
    ]
    subprocess.run(
        [*command, "--quantize=int8", "--prefix=model.sparse"], env=ENVIRONMENT, check=True
    )
    with served(folder) as remote:
        outputs = remote.client.predict("model", candidates={"f": [[0, 49]]})
    assert {key: rows.tolist() for key, rows in outputs.items()} == {
        "mean": [[2] * 8],
        "sum": [[4] * 8],
    }


def test_a_checkpoint_that_does_not_fit_is_refused(checkpoints, trained, folder):
    def refusal(checkpoint, **options):
        with pytest.raises(sparch.ExportError) as error:
            sparch.export(on_meta(), folder, checkpoint=checkpoint, **options)
        assert not folder.exists()
        return str(error.value)

    state, key = trained.state_dict(), "sparse.embedding_bags.c.weight"
    assert f"no tensor {key}" in refusal({k: v for k, v in state.items() if k != key})
    assert "is 50 x 32" in refusal(state | {key: torch.zeros(49, 32)})
    assert "any of ['ema.', 'model.']" in refusal({"model": state, "ema": state})
    assert "any of ['exp_avg.']" in refusal({"exp_avg": state})
    assert "no tensor" in refusal(
        {"model" if k == key else "module": {k: v} for k, v in state.items()}
    )
    assert "no tensor x." in refusal({"model": state, "ema": state}, checkpoint_prefix="x")
    torch.save({"model": state, "extra": range(3)}, folder.with_name("pickled"))
    assert "load it yourself" in refusal(folder.with_name("pickled"))
    assert "nowhere" in refusal(folder.with_name("nowhere"))
    damaged = shutil.copytree(checkpoints["sharded"], folder.with_name("damaged"))
    os.truncate(damaged / "__1_0.distcp", 100)
    assert "__1_0.distcp: cannot read a shard" in refusal(damaged)


MEASURE = """
import sys, torch, sparch
from torch.distributed import checkpoint
def peak():
    return int(next(x for x in open("/proc/self/status") if "VmHWM" in x).split()[1]) << 10
sparch.export(torch.nn.Embedding(50_000, 64), sys.argv[2] + ".warm", quantize="int8")
tables = torch.nn.ModuleDict({n: torch.nn.Embedding(400_000, 64, device="meta") for n in "abcd"})
before = peak()
sparch.export(tables, sys.argv[2], checkpoint=sys.argv[1], quantize="int8")
print(peak() - before)
"""


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", ["torch", "safetensors", "sharded"])
def test_only_one_table_is_held_at_a_time(kind, folder):
    state, path = (
        {f"{name}.weight": torch.rand(400_000, 64) for name in "abcd"},
        folder.with_name(kind),
    )
    savers = {"torch": torch.save, "safetensors": save_file}
    savers.get(
        kind, lambda state, path: torch.distributed.checkpoint.save(state, checkpoint_id=path)
    )(state, path)
    growth = subprocess.check_output([sys.executable, "-c", MEASURE, path, folder], env=ENVIRONMENT)
    assert int(growth) < 1.5 * state["a.weight"].nbytes
