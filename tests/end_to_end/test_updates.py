import concurrent.futures
import contextlib
import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton
from heads import CONFIG, SUMMING, needs_onnx_runtime, write_head_model
from loopback import wait_until
from mutable_models import EVERY_ROW, ROWS, draft, filling, publish, write_model
from programs import BIN, run, serve, sparch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from stored_models import rows, weights_of
from stored_models import write_model as write_stored_model

from sparch import Client, Dense, Error, InvalidRequest


@contextlib.contextmanager
def served(folder, *flags, **options):
    with serve("--model", folder, *flags, **options) as server, Client(server.target) as client:
        server.client = client
        server.read = lambda: client.predict(folder.name, {}, EVERY_ROW)
        server.updates = lambda: json.loads(sparch("status", "--target", server.target, "--json"))[
            "versions"
        ][0]["updates"]
        yield server


def test_a_server_follows_and_a_new_one_starts_fresh(tmp_path):
    folder = write_model(tmp_path / "m")
    with served(folder, metrics="127.0.0.1:0") as server:
        assert server.read().sequence == 0
        assert [
            publish(folder, filling(ids, value)) for ids, value in (([9, 3, 9], 5), ([3], 7))
        ] == [1, 2]
        wait_until(lambda: server.read().sequence == 2)
        printed = server.predict("m", {"candidates": [{"f": 3}, {"f": 9}, {"f": 0}]})
        assert printed["outputs"]["out"] == [[value] * 10 + [1, 1] for value in (7, 5, 0)]
        assert printed["sequence"] == 2
        wait_until(lambda: server.metrics()['sparch_update_sequence{model="m",version="1"}'] == 2)
        assert 0 < server.metrics()['sparch_update_age_seconds{model="m",version="1"}'] < 600
        inputs = [triton.InferInput(f"f.{part}", [1], "INT64") for part in ("values", "lengths")]
        for each in inputs:
            each.set_data_from_numpy(np.ones(1, np.int64))
        with triton.InferenceServerClient(server.target) as stock:
            assert stock.infer("m", inputs).get_response().parameters["sequence"].int64_param == 2
    with served(folder) as server:
        assert server.read()["out"][3, 0] == 7
    assert rows(folder, 9, table="b")[0]["weights"] == [5] * 6
    (tmp_path / "in.csv").write_text("f\n3\n")
    sparch("score", tmp_path / "in.csv", "--model-dir", folder, "--output", tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["out"][0] == 7


@pytest.mark.parametrize("program", ["sparch-server", "sparch-server-simulated"])
def test_racing_publishers_lose_nothing_and_a_request_sees_whole_updates(tmp_path, program):
    folder = write_model(
        tmp_path / "m", settings="shards { columns: 1 placement: RAM } shards { columns: 3 }"
    )
    with (
        served(folder, program=program) as server,
        concurrent.futures.ThreadPoolExecutor(4) as pool,
    ):
        calls = {
            value: pool.submit(publish, folder, filling(range(ROWS), value))
            for value in range(1, 25)
        }
        replies = [server.read()]
        while replies[-1].sequence < len(calls):
            assert not any(call.done() and call.exception() for call in calls.values())
            replies.append(server.read())
    values = {0: 0} | {call.result(): value for value, call in calls.items()}
    assert sorted(values) == list(range(25))
    assert all((reply["out"][:, :10] == values[reply.sequence]).all() for reply in replies)


def altered(path, **changes):
    """With its stamp, but other tensors."""
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    save_file(
        load_file(path) | {k.replace("_", "."): v for k, v in changes.items()}, path, metadata
    )


def of_another_base(path):
    other = write_model(path.parents[2] / "other", value=1)
    publish(other, filling([0], 2))
    shutil.copy(other / "updates/1.safetensors", path)


def cut_short(path):
    os.truncate(path, path.stat().st_size - 1)


def flipped(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("spoil", "kind", "why"),
    [
        (os.remove, "gap", "update 2 is missing"),
        (of_another_base, "wrong_base", "it is for the base model"),
        (lambda path: save_file(filling([0], 2), path), "wrong_base", "publish it with"),
        (lambda path: altered(path, a_rows=np.ones((1, 5), np.float32)), "invalid", "of dim 4"),
        (
            lambda path: altered(path, b_rows=np.full((1, 6), np.nan, np.float32)),
            "invalid",
            "not finite",
        ),
        (lambda path: os.truncate(path, 2**30 + 1), "too_large", "over the limit of 1073741824 B"),
        (cut_short, "damaged", "truncated"),
        (flipped, "damaged", "checksum"),
    ],
)
def test_serving_stays_at_the_last_good_update_and_says_why(tmp_path, spoil, kind, why):
    source, folder = write_model(tmp_path / "source"), write_model(tmp_path / "m")
    for value in (1, 2, 3):
        publish(source, filling([0], value))
    second = source / "updates/2.safetensors"
    good = shutil.copy(second, tmp_path / "good")
    spoil(second)
    with served(folder, metrics="127.0.0.1:0") as running:
        (source / "updates").rename(folder / "updates")
        wait_until(lambda: running.updates()["blocked"])
        with served(folder) as started:
            for server in (running, started):
                assert server.updates()["blocked"] == kind
                assert why in server.updates()["reason"]
                assert server.read()["out"][0, :10].tolist() == [1] * 10
        assert (
            running.metrics()[f'sparch_update_blocked{{model="m",reason="{kind}",version="1"}}']
            == 1
        )
        assert why in run("sparch", "snapshot", folder, tmp_path / "new").stderr
        assert why in run("sparch", "verify", folder).stderr
        refusal = run("sparch", "update", folder, draft(folder, filling([0], 4))).stderr
        assert "cannot publish" in refusal
        assert why in refusal
        os.rename(good, folder / "updates/2.safetensors")
        wait_until(lambda: running.updates()["sequence"] == "3")
        assert not running.updates()["blocked"]


@pytest.mark.parametrize(("spoil", "why"), [(cut_short, "truncated"), (flipped, "checksum")])
def test_nothing_is_published_behind_an_update_that_was_damaged_later(tmp_path, spoil, why):
    folder = write_model(tmp_path / "m")
    second = folder / "updates/2.safetensors"
    with served(folder, "--learner") as server:

        def learn():
            gradients = {"f@a": np.ones((1, 4), np.float32)}
            return server.client.learn("m", {}, {"f": [3]}, gradients=gradients, learning_rate=1)

        assert [publish(folder, filling([0], value)) for value in range(4)] == [1, 2, 3, 4]
        assert learn().sequence == 5
        good = second.read_bytes()
        spoil(second)
        copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
        for each in (folder, copy):
            result = run("sparch", "update", each, draft(each, filling([0], 6)))
            assert result.returncode == 1
            assert re.search(f"servers would refuse update 2: .*{why}", result.stderr)
        with pytest.raises(Error, match=f"FAILED_PRECONDITION.*refuse update 2: .*{why}"):
            learn()
        second.write_bytes(good)
        assert [publish(folder, filling([0], 6)), learn().sequence] == [6, 7]


def test_a_publish_reads_only_the_headers_of_older_updates(tmp_path):
    def bytes_read():
        """Linux adds a child's count to its parent's when the child has ended."""
        return int(Path("/proc/self/io").read_text().split()[1])

    folder = write_model(tmp_path / "m", rows=100_000)
    publish(folder, filling(range(100_000), 1))
    # File times are only as fine as the kernel's tick.
    time.sleep(0.02)
    publish(folder, filling([0], 2))
    start = bytes_read()
    publish(folder, filling([0], 3))
    usual = bytes_read() - start
    (folder / "updates/1.safetensors").touch()
    publish(folder, filling([0], 4))
    assert bytes_read() - start - 2 * usual > (folder / "updates/1.safetensors").stat().st_size / 2


def test_a_log_that_is_rewritten_is_not_followed(tmp_path):
    folder = write_model(tmp_path / "m")
    publish(folder, filling([0], 1))
    with served(folder) as server:
        (folder / "updates/1.safetensors").unlink()
        assert [publish(folder, filling([1], value)) for value in (2, 3)] == [1, 2]
        wait_until(lambda: server.updates()["blocked"] == "rewritten")
        assert server.read().sequence == 1


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"a.ids": np.array([ROWS])}, "id 64 is outside its 64 rows"),
        ({"a.ids": np.array([1.0])}, "not one dimension of I64 or I32"),
        ({"a.ids": np.array([1, 1]), "a.rows": np.eye(2, 4, dtype=np.float32)}, "listed twice"),
        ({"a.rows": np.ones((1, 4))}, "F64 [1, 4], but 1 ids of dim 4 need F32, F16 or BF16"),
        ({"a.rows": np.full((1, 4), np.inf, np.float16)}, "not finite"),
        ({"b.rows": np.full((1, 6), 1e9, np.float32)}, "too large for INT8"),
        ({"b.rows": np.full((1, 10), 0x7C, np.uint8)}, "not finite"),
        ({"b.rows": np.ones((1, 6), np.uint8)}, "or U8 [1, 10]"),
        ({"a.state": np.ones((1, 4), np.float32)}, "not F32 [1, 1]"),
        ({"a.state": -np.ones((1, 1), np.float32)}, "negative"),
        ({"a.admit_ids": np.array([1]), "a.admit_rows": np.array([1])}, "no id map"),
        ({"fixed.ids": np.array([1])}, "not marked `mutable: true`"),
        ({"c.ids": np.array([1])}, 'no table "c"'),
        ({"a.weight": np.array([1])}, 'tensor "a.weight" is not'),
        ({"head": np.ones(3, np.uint8)}, "no head to replace"),
    ],
)
def test_a_wrong_update_is_never_published(tmp_path, changes, why):
    folder = write_model(tmp_path / "m")
    assert why in run("sparch", "update", folder, draft(folder, filling([0], 1) | changes)).stderr
    assert not list(folder.glob("updates/*"))


def test_nothing_is_published_for_another_base_or_after_an_update_of_one(tmp_path):
    folder = write_model(tmp_path / "m")
    made_elsewhere = draft(folder, filling([0], 1), **{"sparch.base": "123"})
    assert 'made for the base model "123"' in run("sparch", "update", folder, made_elsewhere).stderr
    publish(folder, filling([0], 1))
    assert "`sparch snapshot` first" in run("sparch", "quantize", folder, tmp_path / "q").stderr
    with (folder / "model.pbtxt").open("a") as config:
        config.write("# edited")
    assert (
        "cannot publish: servers would refuse"
        in run("sparch", "update", folder, draft(folder, filling([0], 2))).stderr
    )


def test_a_write_that_fails_part_way_harms_nothing(tmp_path):
    folder = write_model(tmp_path / "m")
    publish(folder, filling([0], 1))
    command = [BIN / "sparch", "update", folder, draft(folder, filling(range(ROWS), 2))]
    result = subprocess.run(
        ["prlimit", "--fsize=1000", *command],
        capture_output=True,
        text=True,
        check=False,
        restore_signals=False,
    )
    assert "File too large" in result.stderr
    assert os.listdir(folder / "updates") == ["1.safetensors"]
    assert publish(folder, filling([0], 3)) == 2


@pytest.mark.may_skip
def test_a_full_disk_fails_the_publish_and_harms_nothing(tmp_path):
    folder = write_model(tmp_path / "m", rows=10_000)
    (folder / "updates").mkdir()
    small, large = (draft(folder, filling(range(count), 1)) for count in (1, 10_000))
    script = """mount -t tmpfs -o size=64k tmpfs "$1/updates" && echo mounted &&
        for f in "$2" "$3" "$2"; do "$0" update "$1" "$f"; done; ls -A "$1/updates\""""
    command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        script,
        BIN / "sparch",
        folder,
        small,
        large,
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if "mounted" not in result.stdout:
        pytest.skip("this host does not allow a private tmpfs")
    assert "No space left on device" in result.stderr
    assert result.stdout.splitlines()[3:] == ["1.safetensors", "2.safetensors"]


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("tables", "# note\ntables", "go back from update 1"),
        ("mutable: true", "", "no table is mutable"),
    ],
)
def test_an_edit_of_the_config_does_not_take_a_server_back(tmp_path, old, new, why):
    folder = write_model(tmp_path / "models/m/1")
    publish(folder, filling([0], 5))
    with (
        serve("--model-repository", tmp_path / "models") as server,
        Client(server.target) as client,
    ):
        (folder / "model.pbtxt").write_text((folder / "model.pbtxt").read_text().replace(old, new))
        wait_until(lambda: why in server.log)
        assert client.predict("m", {}, EVERY_ROW)["out"][0, 0] == 5
    assert "restore it" in run("sparch", "snapshot", folder, tmp_path / "new").stderr


def test_versions_never_share_a_mutable_table(tmp_path):
    folders = [write_model(tmp_path / f"models/m/{version}") for version in (1, 2)]
    with (
        serve("--model-repository", tmp_path / "models") as server,
        Client(server.target) as client,
    ):
        assert "(1 shared)" in server.log
        publish(folders[0], filling([0], 5))
        wait_until(lambda: client.predict("m", {}, EVERY_ROW, version=1).sequence == 1)
        assert not client.predict("m", {}, EVERY_ROW, version=2)["out"][:, :10].any()


def test_ids_are_admitted_and_evicted_and_a_snapshot_has_it_all(tmp_path):
    folder = write_stored_model(
        tmp_path / "m", "mutable: true out_of_range: SKIP", ids=[70, 80], lookup="default_id: 70"
    )
    assert (
        "default_id"
        in run("sparch", "update", folder, draft(folder, {"t.evict_ids": np.array([70])})).stderr
    )
    many = np.arange(100, 900)
    with served(folder) as server:

        def read(ids):
            return server.client.predict("m", {}, {"f": ids}, outputs=["f"])

        publish(
            folder,
            {
                "t.evict_ids": np.array([80]),
                "t.admit_ids": np.array([70, -5]),
                "t.admit_rows": np.array([9, 1]),
            },
        )
        publish(
            folder,
            {
                "t.admit_ids": many * 2**40,
                "t.admit_rows": many,
                "t.ids": np.array([1], np.int32),
                "t.rows": np.ones((1, 8), np.float16),
            },
        )
        wait_until(lambda: read([70]).sequence == 2)
        ids = [80, -5, [], 899 * 2**40]
        expected = [[0] * 8, [1] * 8, *weights_of([9, 899]).tolist()]
        assert read(ids)["f"].tolist() == expected
    assert "the base and 2 updates" in sparch("snapshot", folder, tmp_path / "2/m")
    with served(tmp_path / "2/m") as server:
        assert (read(ids).sequence, read(ids)["f"].tolist()) == (0, expected)
    assert (
        rows(tmp_path / "2/m", "--part", "state", -5)[0]["state"] == (-weights_of([1])[0]).tolist()
    )
    sparch("snapshot", folder, tmp_path / "first", "--up-to", 1)
    assert rows(tmp_path / "first", -5)[0]["weights"] == weights_of([1])[0].tolist()
    assert 'source: "t"' in (tmp_path / "first/model.pbtxt").read_text()
    sparch("update", "--rebase", tmp_path / "first", folder / "updates/2.safetensors")
    assert rows(tmp_path / "first", -5)[0]["weights"] == [1] * 8


@needs_onnx_runtime
def test_a_new_head_comes_with_its_rows(tmp_path):
    def head(name, graph):
        return np.fromfile(write_head_model(tmp_path / name, graph) / "head.onnx", np.uint8)

    folder = write_head_model(
        tmp_path / "m", config=CONFIG.replace('name: "t"', 'name: "t" mutable: true')
    )
    renamed = draft(folder, {"head": head("a", SUMMING.replace("score", "other"))})
    assert "its outputs differ" in run("sparch", "update", folder, renamed).stderr

    def score(server):
        reply = server.client.predict(
            "m", {"user": [], "context": Dense([0, 0])}, {"item": [7], "price": Dense([0])}
        )
        return reply.sequence, reply["score"].tolist()

    with served(folder) as server:
        assert score(server) == (0, [7])
        tripled = head("b", SUMMING.replace("{1, 0}", "{3, 0}"))
        publish(
            folder,
            {"head": tripled, "t.ids": np.array([7]), "t.rows": np.full((1, 2), 10, np.float32)},
        )
        wait_until(lambda: score(server) != (0, [7]))
        assert score(server) == (1, [30])
    sparch("snapshot", folder, tmp_path / "2/m")
    with served(tmp_path / "2/m") as server:
        assert score(server) == (0, [30])


def test_only_the_learner_learns_and_only_what_it_can(tmp_path):
    folder = write_model(tmp_path / "m")
    (tmp_path / "token").write_text("secret")

    def learn(client, gradients, learning_rate=0.5):
        return client.learn("m", {}, {"f": [3]}, gradients=gradients, learning_rate=learning_rate)

    good = {"f@a": np.full((1, 4), 2, np.float32), "f@fixed": np.ones((1, 2), np.float32)}
    with served(folder) as server, pytest.raises(Error, match="needs --learner"):
        learn(server.client, good)
    with (
        served(folder, "--learner", "--admin-token-file", tmp_path / "token") as server,
        Client(server.target, admin_token="secret") as client,
    ):
        with pytest.raises(Error, match="UNAUTHENTICATED"):
            learn(server.client, good)
        for gradients, rate, why in (
            (good, 0, "learning rate"),
            ({"f@a": np.ones((1, 5), np.float32)}, 1, r'5 gradients.*"f@a" \[1, 4\]'),
            ({"f@a": np.full((1, 4), np.nan, np.float32)}, 1, "not finite"),
            ({"f@a": np.full((1, 4), 1e30, np.float32)}, 1, "would leave row 3"),
            ({"out": np.ones((1, 12), np.float32)}, 1, "only an FP32, FP16 or BF16 table"),
        ):
            with pytest.raises(InvalidRequest, match=why):
                learn(client, gradients, rate)
        step = learn(client, good)
        assert (step.sequence, step.rows) == (1, 1)
        assert server.read()["out"][3].tolist() == [-0.5] * 4 + [0] * 6 + [1, 1]
    sparch("snapshot", folder, tmp_path / "new")
    assert [row["state"] for row in rows(tmp_path / "new", "--part", "state", 3, 4, table="a")] == [
        [4],
        [0],
    ]
