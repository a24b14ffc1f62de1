"""Lookups, bad requests, updates, gradient steps and version swaps together, for a long time."""

import collections
import concurrent.futures
import itertools
import json
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from flags import suite_parser
from processes import sparch as tool
from processes import start_sparch
from safetensors.numpy import save_file

import sparch

ROWS = 200_000
UPDATED_ROWS = 5_000
CONFIG = """
tables { name: "live" mutable: true } tables { name: "learnt" mutable: true optimizer: SGD }
tables { name: "own" } tables { name: "far" placement: SSD }
collections { name: "u" request_only: true lookups { feature: "user" table: "own" pooling: MEAN } }
collections { name: "c" lookups { feature: "hot" table: "live" }
  lookups { feature: "any" table: "far" } lookups { feature: "seen" table: "learnt" } }
groups { name: "out" keys: ["user", "hot", "any"] }
format_version: 1
"""


class Soak:
    """Table "own" holds its version, "far" each row's number, and "live" the last update's mark."""

    def __init__(self, scratch: Path) -> None:
        self.scratch, self.version = scratch, 0
        self.counts: collections.Counter[str] = collections.Counter()
        # This is keyed by version and sequence number.
        self.marks: dict[tuple[int, int], int] = {}
        self.swap()

    def folder(self, version: int) -> Path:
        return self.scratch / f"models/m/{version}"

    def swap(self, *_: object) -> None:
        source, version = self.scratch / "source", self.version + 1
        source.mkdir()
        tables = {
            name: np.zeros((ROWS, 16), np.float32) for name in ("live", "learnt", "own", "far")
        }
        tables["own"] += version
        tables["far"] += np.arange(ROWS, dtype=np.float32)[:, None]
        save_file(tables, source / "tables.safetensors")
        (source / "model.pbtxt").write_text(CONFIG)
        tool("import", source, self.folder(version), quiet=True)
        shutil.rmtree(source)
        self.marks[version, 0], self.version = 0, version
        shutil.rmtree(self.folder(version - 3), ignore_errors=True)

    def update(self, client: sparch.Client, random: Any) -> None:
        """Publishes one update, and then has the learner publish one."""
        version, mark = client.metadata("m").version, int(random.integers(1, 2**20))
        sequence = max(number for each, number in self.marks.copy() if each == version)
        self.marks[version, sequence + 1] = self.marks[version, sequence + 2] = mark
        rows = np.full((UPDATED_ROWS, 16), mark, np.float32)
        save_file({"live.ids": np.arange(UPDATED_ROWS), "live.rows": rows}, self.scratch / "delta")
        tool("update", self.folder(version), self.scratch / "delta")
        ids = np.unique(random.integers(ROWS, size=500))

        def read() -> sparch.Outputs:
            return client.predict("m", {}, {"seen": ids}, outputs=["seen"], version=version)

        before, gradients = read()["seen"], {"seen": np.ones((len(ids), 16))}
        step = client.learn(
            "m", {}, {"seen": ids}, gradients=gradients, learning_rate=0.5, version=version
        )
        after = read()
        assert after.sequence == step.sequence == sequence + 2
        assert (after["seen"] == before - 0.5).all()

    def look_up(self, client: sparch.Client, random: Any) -> None:
        count = int(random.integers(1, 600))
        ids = {
            "hot": random.integers(UPDATED_ROWS, size=count),
            "any": random.zipf(1.1, count) % ROWS,
        }
        reply = client.predict("m", {"user": random.integers(ROWS, size=32)}, ids)
        assert reply.sequence is not None
        user, hot, far = np.split(reply["out"], 3, axis=1)
        assert (user == reply.version).all()
        assert (hot == self.marks[reply.version, reply.sequence]).all()
        assert (far == ids["any"][:, None]).all()

    @staticmethod
    def misbehave(client: sparch.Client, random: Any) -> None:
        good: dict[str, Any] = {
            "model": "m",
            "request": {"user": [1]},
            "candidates": {"hot": [1], "any": [1]},
        }
        many = {"hot": np.zeros(50_000, np.int64), "any": random.integers(ROWS, size=50_000)}
        faults: list[tuple[dict[str, Any], Any]] = [
            ({"candidates": {"hot": [1], "any": [ROWS]}}, sparch.InvalidRequest),
            ({"candidates": {"hot": [1]}}, sparch.InvalidRequest),
            ({"outputs": ["nothing"]}, sparch.InvalidRequest),
            ({"model": "other"}, sparch.NotFound),
            (
                {"candidates": many, "timeout": 0.005},
                (sparch.DeadlineExceeded, sparch.ResourceExhausted),
            ),
        ]
        change, error = faults[random.integers(len(faults))]
        try:
            client.predict(**good | change)
        except error:
            return
        raise AssertionError(f"a bad request succeeded: {list(change)}")

    def repeat(
        self, act: Callable[..., None], pause: float, target: str, over: threading.Event
    ) -> None:
        random = np.random.default_rng(int(pause * 1e6))
        try:
            with sparch.Client(target, retries=0) as client:
                while not over.wait(pause):
                    act(client, random)
                    self.counts[act.__name__] += 1
        finally:
            over.set()


def main() -> None:
    parser = suite_parser("soak", __doc__, quick="ten seconds instead of 30 minutes")
    arguments = parser.parse_args()
    seconds, swap_every = (10, 3) if arguments.quick else (1800, 20)
    with tempfile.TemporaryDirectory() as name:
        soak, over, samples = Soak(Path(name)), threading.Event(), []
        acts: list[tuple[Callable[..., None], float]] = [
            (soak.look_up, pause) for pause in (0.010, 0.011, 0.012)
        ]
        acts += [(soak.misbehave, 0.2), (soak.update, 0.5), (soak.swap, swap_every)]
        with (
            start_sparch(
                Path(name, "log"), "--model-repository", Path(name, "models"), "--learner"
            ) as server,
            concurrent.futures.ThreadPoolExecutor(len(acts)) as pool,
        ):
            with sparch.Client(server.target) as client:
                client.metadata("m")
            runs = [
                pool.submit(soak.repeat, act, pause, server.target, over) for act, pause in acts
            ]
            end = time.monotonic() + seconds
            while time.monotonic() < end and not over.wait(1):
                samples.append(
                    (server.resident_bytes() >> 20, len(os.listdir(f"/proc/{server.pid}/fd")))
                )
            over.set()
            for run in runs:
                run.result()
    edges = [len(samples) * part // 6 for part in range(7)]
    figures: dict[str, Any] = dict(soak.counts)
    for column, label in enumerate(("resident_mib_by_sixth", "open_files_by_sixth")):
        figures[label] = [
            statistics.median_low(row[column] for row in samples[a:b])
            for a, b in itertools.pairwise(edges)
        ]
    print(
        json.dumps(figures)
        if arguments.json
        else "\n".join(f"{k:24}{v}" for k, v in figures.items())
    )
    if len(soak.counts) < 4:
        raise SystemExit("some of the traffic never ran")
    # After the first sixth, the number of loaded versions is steady. A quick run is too short.
    for label in () if arguments.quick else ("resident_mib_by_sixth", "open_files_by_sixth"):
        if figures[label][-1] > 1.1 * figures[label][1]:
            raise SystemExit(f"{label} grew by more than a tenth")


if __name__ == "__main__":
    main()
