"""What does not fit the server's memory is refused alone, as the server's own trouble."""

import json
import re
import resource
from pathlib import Path

import numpy as np
import pytest
from heads import CONFIG, needs_onnx_runtime, write_head_model
from loopback import wait_until
from programs import run, serve, write_stamped_model

import sparch

MIB = 1 << 20
# Requests get 104 MiB of this, and a message may have 32 MiB.
SMALL = "--memory-limit", "256MiB"
WIDE_CONFIG = CONFIG.replace(
    "dim: 2 request_only: true default_value: [100, 200]", "dim: 4096 request_only: true"
)
WIDE_INPUT = """head (float[N, 2] item, float[N, 4096] context) => (float[N] score) {
  axis = Constant <value = int64[1] {1}> ()
  both = Concat <axis = 1> (item, context)
  score = ReduceSum <keepdims = 0> (both, axis)
}"""
# It makes a tensor of 8 MiB for each candidate.
HUNGRY = """head (float[N, 2] item) => (float[N] score) {
  times = Constant <value = int64[2] {1, 1048576}> ()
  axis = Constant <value = int64[1] {1}> ()
  wide = Tile(item, times)
  score = ReduceMax <keepdims = 0> (wide, axis)
}"""


def parts(server):
    found = (
        re.fullmatch(r'sparch_memory_bytes{part="(\w+)"} (.*)', f"{k} {v}")
        for k, v in server.metrics().items()
    )
    return {match[1]: float(match[2]) for match in found if match}


def held_for_requests(server):
    return sum(
        size for part, size in parts(server).items() if part not in ("models", "program", "other")
    )


@needs_onnx_runtime
def test_a_repeated_input_is_refused_if_it_does_not_fit_and_small_in_slices(tmp_path):
    whole = write_head_model(tmp_path / "whole", WIDE_INPUT, WIDE_CONFIG)
    sliced = write_head_model(tmp_path / "sliced", WIDE_INPUT, WIDE_CONFIG, independent_rows="true")
    user, items = {"context": sparch.Dense(np.ones(4096))}, np.arange(1 << 16) % 1000
    with (
        serve("--model", whole, "--model", sliced, *SMALL) as server,
        sparch.Client(server.target, retries=0) as client,
    ):
        with pytest.raises(
            sparch.ResourceExhausted, match=r"no room for 1\.0 GiB .*--memory-limit"
        ):
            client.predict("whole", user, {"item": items})
        assert client.predict("whole", user, {"item": [5]})["score"].tolist() == [4102]
        assert np.array_equal(
            client.predict("sliced", user, {"item": items})["score"], items + 4097
        )


@needs_onnx_runtime
def test_a_head_that_runs_out_of_memory_is_not_the_callers_mistake(tmp_path):
    model = write_head_model(tmp_path / "m", HUNGRY)
    (tmp_path / "rows.csv").write_text("item\n" + "5\n" * 100)
    with serve("--model", model, *SMALL) as server:
        with sparch.Client(server.target, retries=0) as client:
            with pytest.raises(sparch.ResourceExhausted, match="for the head"):
                client.predict("m", None, {"item": [5] * 100})
            assert client.predict("m", None, {"item": [5]})["score"].tolist() == [5]
        files = (
            tmp_path / "rows.csv",
            "--output",
            tmp_path / "scores.csv",
            "--bad-rows",
            tmp_path / "bad.jsonl",
        )
        scored = run(
            "sparch", "score", *files, "--target", server.target, "--model", "m", "--timeout", 1
        )
        assert scored.returncode != 0
        assert "for the head" in scored.stderr


@needs_onnx_runtime
def test_an_allocation_that_the_system_refuses_fails_only_its_request(tmp_path):
    model = write_head_model(tmp_path / "m", HUNGRY)
    with serve("--model", model) as server, sparch.Client(server.target, retries=0) as client:
        client.predict("m", None, {"item": [5]})
        pages = int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + 256 * MIB
        usual = resource.prlimit(server.process.pid, resource.RLIMIT_AS, (limit, -1))
        with pytest.raises(sparch.ResourceExhausted, match="cannot allocate"):
            client.predict("m", None, {"item": [5] * 100})
        assert client.predict("m", None, {"item": [5]})["score"].tolist() == [5]
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, usual)


def test_rewritten_ids_count_and_an_idle_server_holds_nothing_for_requests(tmp_path):
    model = write_stamped_model(tmp_path / "m", 1)
    config = (model / "model.pbtxt").read_text()
    (model / "model.pbtxt").write_text(
        re.sub(r"name: '[ab]'", r"\g<0> out_of_range: MODULO", config)
    )

    def bag(ids):
        return {"f": sparch.Jagged(np.full(ids, 99, np.int32), np.array([ids]))}

    with (
        serve("--model", model, *SMALL, metrics="127.0.0.1:0") as server,
        sparch.Client(server.target, retries=0) as client,
    ):
        # The message has 24 MiB, and each of two lookups rewrites it to 48.
        with pytest.raises(sparch.ResourceExhausted, match="for a request's inputs"):
            client.predict("m", None, bag(6 * MIB))
        with pytest.raises(sparch.ResourceExhausted, match="larger than max"):
            client.predict("m", None, bag(9 * MIB))

        def keeps_buffers():
            assert client.predict("m", None, bag(MIB))["out"].tolist() == [[MIB] * 64]
            return parts(server)["idle"] >= 20 * MIB

        wait_until(keeps_buffers)
        wait_until(lambda: held_for_requests(server) == 0)


def test_requests_share_what_the_models_leave(tmp_path):
    def share():
        return server.metrics()["sparch_request_memory_limit_bytes"]

    with serve(
        "--model-repository", tmp_path, "--poll-interval", 0.05, *SMALL, metrics="127.0.0.1:0"
    ) as server:
        empty = share()
        write_stamped_model(tmp_path / "m/.new", 1, rows=64 * MIB // 256).rename(tmp_path / "m/1")
        wait_until(lambda: server.metrics()["sparch_model_memory_bytes"] > 0)
        assert parts(server)["models"] >= 64 * MIB
        assert share() <= empty - 32 * MIB


def test_the_default_limits_follow_the_memory_limit(tmp_path):
    with (
        serve("--model", write_stamped_model(tmp_path / "m", 1), *SMALL) as server,
        sparch.Client(server.target, retries=0) as client,
    ):
        status = json.loads(run("sparch", "status", "--json", "--target", server.target).stdout)
        assert str(192 * MIB) in json.dumps(status)
        with pytest.raises(sparch.InvalidRequest, match=r"over the limit of 64\.0 MiB"):
            client.predict("m", None, {"f": np.zeros(300_000, np.int32)})
