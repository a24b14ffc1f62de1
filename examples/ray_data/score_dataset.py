"""Scores a Parquet dataset on a local Ray cluster, whose workers call a sparch server."""

import argparse
import os
import subprocess
from pathlib import Path
from typing import Any

# Keeps the cluster on loopback, and from reporting on itself.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

import pyarrow as pa
import pyarrow.parquet as pq
import ray
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

import sparch

IDS, CANDIDATES = 10_000, 100


class Score:
    """One of these lives in each of Ray's workers."""

    def __init__(self, target: str, version: int) -> None:
        self.client = sparch.Client(target, priority="batch", timeout=300, retries=100)
        self.version = version

    def __call__(self, batch: Any) -> Any:
        return self.client.score("ranker", batch, keep=["row"], version=self.version)


def score_dataset(target: str, rows: Path, scores: Path) -> None:
    # Every worker gets the same version, even if a new one arrives meanwhile.
    with sparch.Client(target) as client:
        version = client.metadata("ranker").version
    ray.init(address="local", num_cpus=4, num_gpus=0, include_dashboard=False)
    try:
        ray.data.read_parquet(str(rows)).map_batches(
            Score,
            fn_constructor_args=(target, version),
            batch_format="pyarrow",
            batch_size=4096,
            compute=ray.data.ActorPoolStrategy(size=2),
        ).write_parquet(str(scores))
    finally:
        ray.shutdown()


def make_model_and_rows(folder: Path, count: int) -> torch.Tensor:
    """Writes both, at random, and returns PyTorch's scores."""
    tables = [EmbeddingBagConfig(IDS, 16, name, feature_names=[name]) for name in ("user", "item")]
    model = DLRM(EmbeddingBagCollection(tables), 1, [16], [32, 1])
    users = torch.arange(count) // CANDIDATES % IDS
    items, prices = torch.randint(IDS, (count,)), torch.rand(count, 1)
    lengths = torch.ones(2 * count, dtype=torch.int64)
    inputs = (
        prices,
        KeyedJaggedTensor.from_lengths_sync(["user", "item"], torch.cat([users, items]), lengths),
    )
    sparch.export(model, folder / "ranker", example_inputs=inputs, request_only=["user"])
    columns = {
        "row": torch.arange(count),
        "user": users,
        "item": items,
        "dense_features": prices[:, 0],
    }
    pq.write_table(
        pa.table({name: values.numpy() for name, values in columns.items()}),
        folder / "rows.parquet",
    )
    scores: torch.Tensor = model(*inputs).detach()[:, 0]
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Example: python score_dataset.py scratch --rows 10000"
    )
    parser.add_argument(
        "folder", type=Path, help="a new or empty one, for the model, rows and scores"
    )
    parser.add_argument("--rows", type=int, default=200_000)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    expected = make_model_and_rows(folder, arguments.rows)

    target = f"unix:{folder}/socket"
    command = [
        "sparch-server",
        "--model",
        str(folder / "ranker"),
        "--listen",
        target,
        "--metrics-listen",
        "off",
    ]
    with subprocess.Popen(command) as server:
        try:
            score_dataset(target, folder / "rows.parquet", folder / "scores")
        finally:
            server.terminate()
    scores = pq.read_table(folder / "scores").sort_by("row")["score"].to_numpy()
    torch.testing.assert_close(torch.tensor(scores), expected)
    print(f"{len(scores):,} scores in {folder / 'scores'} equal PyTorch's")


if __name__ == "__main__":
    main()
