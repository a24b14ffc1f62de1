"""Public samples, scored from their files, against TorchRec."""

import csv
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from heads import needs_onnx_runtime
from programs import BIN, ROOT, sparch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.criteo import (
    DEFAULT_CAT_NAMES,
    BinaryCriteoUtils,
    InMemoryBinaryCriteoIterDataPipe,
)
from torchrec.models.dlrm import DLRM

import sparch as package

DATA = Path(os.environ.get("SPARCH_DATA", ROOT / "../shared/data"))
ROWS = 1009
pytestmark = needs_onnx_runtime


def sample(name):
    if not (DATA / name).exists():
        pytest.skip(f"no {name}; $SPARCH_DATA names its folder")
    return DATA / name


def dlrm(features, dense):
    tables = [
        EmbeddingBagConfig(ROWS, 8, f"t{i}", feature_names=[name])
        for i, name in enumerate(features)
    ]
    model = DLRM(EmbeddingBagCollection(tables), dense, [8], [32, 1])
    # Large enough for every id to show in the score.
    for table in model.sparse_arch.parameters():
        torch.nn.init.normal_(table, std=0.5)
    return model


def score(folder, *arguments):
    out = folder.with_name("scores.jsonl")
    sparch("score", *arguments, "--model-dir", folder, "--output", out)
    return torch.tensor([[json.loads(line)["score"]] for line in out.read_text().splitlines()])


class RawCounts(torch.nn.Module):
    """Does to dense values what TorchRec's Criteo loader does: the least of the file becomes 2."""

    def __init__(self, model, least):
        super().__init__()
        self.model, self.shift = model, 2 - least

    def forward(self, dense, features):
        return self.model(torch.log(dense + self.shift), features)


def made_up_criteo():
    generator = random.Random(1)
    return [
        [
            "0",
            *(generator.choice(["", str(generator.randint(-1, 9999))]) for _ in range(13)),
            *(generator.choice(["", f"{generator.getrandbits(32):08x}"]) for _ in range(26)),
        ]
        for _ in range(100)
    ]


@pytest.mark.parametrize("real", [pytest.param(True, marks=pytest.mark.may_skip), False])
def test_criteo_equals_torchrecs_loader_feeding_its_dlrm(folder, tmp_path, real):
    rows = (
        list(csv.reader(sample("criteo_sample.csv").read_text().splitlines()))[1:]
        if real
        else made_up_criteo()
    )
    raw = tmp_path / "day_0"
    raw.write_text(
        "".join("\t".join(cell.removesuffix(".0") for cell in row) + "\n" for row in rows)
    )
    arrays = [str(tmp_path / f"{name}.npy") for name in ("dense", "sparse", "labels")]
    BinaryCriteoUtils.tsv_to_npys(str(raw), *arrays)
    (batch,) = InMemoryBinaryCriteoIterDataPipe(
        "train", *([each] for each in arrays), len(rows), 0, 1, hashes=[ROWS] * 26
    )
    model = dlrm(DEFAULT_CAT_NAMES, 13)
    expected = model(batch.dense_features, batch.sparse_features).detach()

    least = min(float(cell or 0) for row in rows for cell in row[1:14])
    example = torch.ones(len(rows), 13), batch.sparse_features
    package.export(
        RawCounts(model, least), folder, example_inputs=example, out_of_range="modulo", default_id=0
    )
    flags = "--ids", "hex", "--column", "dense=I1..I13"
    torch.testing.assert_close(
        score(folder, raw, "--columns", "label,I1..I13,cat_0..cat_25", *flags), expected
    )
    if real:
        renames = [each for i in range(26) for each in ("--column", f"cat_{i}=C{i + 1}")]
        torch.testing.assert_close(
            score(folder, sample("criteo_sample.csv"), *flags, *renames), expected
        )


def export_and_predict(folder, rows, features, dense, request_only, separator):
    bags = [
        [int(float(id_)) % ROWS for id_ in row[name].split(separator) if id_]
        for name in features
        for row in rows
    ]
    ids = torch.tensor([id_ for bag in bags for id_ in bag])
    inputs = (
        torch.tensor([[float(row[dense] or 0)] for row in rows]),
        KeyedJaggedTensor.from_lengths_sync(features, ids, torch.tensor([*map(len, bags)])),
    )
    model = dlrm(features, 1)
    package.export(
        model, folder, example_inputs=inputs, out_of_range="modulo", request_only=request_only
    )
    return model(*inputs).detach()


@pytest.mark.may_skip
@pytest.mark.parametrize("name", ["taobao_sample.csv", "taobao_sample.parquet"])
def test_taobao(folder, name):
    features = ["userid", "adgroup_id", "brand", "pvalue_level"]
    if name.endswith("csv"):
        rows = list(csv.DictReader(sample(name).read_text().splitlines()))
        features.append("click_sequence")
    else:
        table = pq.read_table(sample(name)).to_pylist()
        rows = [{k: "" if v is None else str(v) for k, v in row.items()} for row in table]
    expected = export_and_predict(folder, rows, features, "age_level", ["userid"], "^")
    flags = "--list-separator", "^", "--column", "dense_features=age_level"
    torch.testing.assert_close(score(folder, sample(name), *flags), expected)


@pytest.mark.may_skip
def test_movielens_ratings(folder):
    path = sample("ml-100k/ml-100k.inter")
    rows = list(csv.DictReader(path.read_text().splitlines(), delimiter="\t"))
    expected = export_and_predict(
        folder, rows, ["user_id:token", "item_id:token"], "rating:float", ["user_id:token"], " "
    )
    torch.testing.assert_close(
        score(folder, path, "--column", "dense_features=rating:float"), expected
    )


def test_the_ray_example(tmp_path):
    command = [
        sys.executable,
        ROOT / "examples/ray_data/score_dataset.py",
        tmp_path,
        "--rows",
        "20000",
    ]
    environment = {
        **os.environ,
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "PYTHONPATH": ROOT / "client/python",
    }
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "equal PyTorch's" in result.stdout
    assert np.array_equal(np.sort(pq.read_table(tmp_path / "scores")["row"]), np.arange(20000))
