"""Quantising, checksums and golden requests."""

import re

import pytest
import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from programs import LOCAL, run
from programs import sparch as tool
from safetensors.torch import load_file
from torchrec.modules import feature_processor_, mc_embedding_modules
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec_models import (
    ROWS,
    Holder,
    assert_same,
    bags,
    batch,
    id_maps,
    quantised,
    served,
    table,
)

import sparch

FORMATS = ["int8", "int4", "int2", "fp8", "fp16", "bf16"]


def stored(folder, name="a"):
    return load_file(folder / "tables.safetensors")[f"table/{name}"].view(torch.uint8)


def reference_bytes(module, name):
    weight = module.embedding_bags["a"].weight.detach()
    if name == "fp8":
        return torch.ops.fbgemm.FloatToHFP8Quantized(weight, 4, 7, 240.0)
    if name == "bf16":
        return weight.bfloat16().view(torch.uint8)
    dtype = {
        "int8": torch.qint8,
        "int4": torch.quint4x2,
        "int2": torch.quint2x4,
        "fp16": torch.half,
    }[name]
    rows = quantised(module, dtype).embedding_bags["a"].weight
    return getattr(rows, "elem", rows)


@pytest.mark.parametrize("name", FORMATS)
def test_both_quantisers_give_torchrecs_bytes(name, tmp_path):
    module = torchrec.EmbeddingBagCollection([table("a", ["item"], 40, rows=20_000)])
    weight = module.embedding_bags["a"].weight.data
    weight *= torch.logspace(-9, 4, len(weight))[:, None]
    weight[::7] += 3
    weight[1], weight[2], weight[3] = 0, 0.1, torch.arange(40) / 2
    sparch.export(module, tmp_path / "float")
    sparch.export(module, tmp_path / "python", quantize=name)
    tool("quantize", tmp_path / "float", tmp_path / "tool", "--format", name)
    expected = reference_bytes(module, name)
    for folder in (tmp_path / "python", tmp_path / "tool"):
        assert torch.equal(stored(folder), expected[:, : stored(folder).shape[1]])
        assert " ok" in tool("verify", folder)


@pytest.mark.parametrize("name", FORMATS)
def test_both_quantisers_agree_on_dims_that_fbgemm_refuses(name, tmp_path):
    module = torch.nn.EmbeddingBag(9, 7)
    sparch.export(module, tmp_path / "float")
    sparch.export(module, tmp_path / "python", quantize=name)
    tool("quantize", tmp_path / "float", tmp_path / "tool", "--format", name)
    assert torch.equal(*(stored(tmp_path / by, "embedding") for by in ("python", "tool")))


def test_fp8_pools_as_fbgemm_does(folder):
    sparch.export(torchrec.EmbeddingBagCollection([table("a", ["item"])]), folder, quantize="fp8")
    spec = ("a", ROWS, 16, SparseType.FP8, EmbeddingLocation.HOST)
    op = IntNBitTableBatchedEmbeddingBagsCodegen(
        [spec], device="cpu", output_dtype=SparseType.FP32, weight_lists=[(stored(folder), None)]
    )
    features = batch(["item"])
    with served(folder) as remote:
        assert_same(remote(features), {"item": op(features.values(), features.offsets())})


def test_bf16_pools_as_pytorch_does(folder):
    module = bags()
    sparch.export(module, folder, quantize="bf16")
    with served(folder) as remote:
        assert_same(remote(batch()), module.bfloat16().float()(batch()))


def test_the_loss_from_quantising_is_reported_apart(folder):
    report = sparch.export(bags(), folder, quantize={"c": "int4"})
    assert report.formats == {"a": "FP32", "b": "FP32", "c": "INT4"}
    assert [key for key, error in report.quantization_error.items() if error] == ["tags"]
    assert report.quantization_error["tags"] > 0.05
    assert float(re.search(r"tags +\d+ +(\S+)", tool("verify", folder))[1]) < 1e-5


def test_a_derived_folder_keeps_id_maps_and_position_weights(tmp_path):
    configs = [table("m", ["raw"])]
    positions = feature_processor_.PositionWeightedModuleCollection({"user": 9})
    positions.position_weights["user"].data.uniform_(-1, 1)
    model = Holder(
        weighted=FeatureProcessedEmbeddingBagCollection(bags(weighted=True), positions),
        mapped=mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(
            torchrec.EmbeddingBagCollection(configs), id_maps(configs)
        ),
    )
    features = batch(["user", "item", "tags", "raw"])
    model.mapped(features)
    sparch.export(model, tmp_path / "float", request_only=["user"])
    sparch.export(model, tmp_path / "python", request_only=["user"], quantize="int8")
    assert "LARGEST CHANGE" in tool("quantize", tmp_path / "float", tmp_path / "tool")
    with served(tmp_path / "python") as python, served(tmp_path / "tool") as derived:
        torch.testing.assert_close(dict(derived(features)), dict(python(features)), rtol=0, atol=0)


def flip_a_bit(folder):
    data = bytearray((folder / "tables.safetensors").read_bytes())
    data[-200] ^= 1
    (folder / "tables.safetensors").write_bytes(data)


def change_pooling(folder):
    config = folder / "model.pbtxt"
    config.write_text(config.read_text().replace("pooling: MEAN", ""))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (flip_a_bit, "the checksum is"),
        (change_pooling, 'fails its golden requests: key "item@b"'),
        (lambda folder: (folder / "golden.binpb").unlink(), "golden.binpb"),
    ],
)
def test_every_program_refuses_a_damaged_folder(damage, words, folder):
    sparch.export(bags(), folder)
    damage(folder)
    serve = ["--model", folder, *LOCAL]
    for command in (
        ["sparch", "verify", folder],
        ["sparch", "quantize", folder, folder.with_name("derived")],
        ["sparch-server", *serve],
        ["sparch-server-simulated", *serve],
    ):
        result = run(*command)
        assert result.returncode == 1
        assert words in result.stderr
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("value", [float("nan"), -1e6])
def test_a_row_that_cannot_be_quantised_is_named_and_leaves_nothing(value, folder):
    module = torch.nn.EmbeddingBag(1000, 4)
    module.weight.data[777, 1] = value
    with pytest.raises(sparch.ExportError, match="row 777"):
        sparch.export(module, folder, quantize="int8")
    sparch.export(module, folder)
    assert "row 777" in run("sparch", "quantize", folder, folder.with_name("derived")).stderr
    with pytest.raises(sparch.ExportError, match="not an empty folder"):
        sparch.export(module, folder)
    assert list(folder.parent.iterdir()) == [folder]
