import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from loopback import wait_until
from programs import BIN, LOCAL, run, serve, sparch
from stored_models import plan, request_for, rows, weights_of, write_model

SPARSE = [-(2**63), -1, 7, 2**32 + 7, 2**63 - 1]


def refusal(folder):
    result = run("sparch-server", "--model", folder, *LOCAL)
    assert result.returncode == 1
    return result.stderr


def drop_from_page_cache(folder):
    """After this, some reads wait for the disk."""
    for path in folder.glob("*/*.sst"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def test_a_table_ten_times_the_budget_serves_from_a_folder_that_it_never_writes(tmp_path):
    source, folder = write_model(tmp_path / "source", rows=100_000), tmp_path / "m"
    budget = "--memory-budget", 100_000 * 32 // 10
    assert "`sparch import` moves" in run("sparch", "plan", source, "--ram", budget[1]).stderr
    sparch("import", source, folder, "--table", "t")
    shutil.rmtree(source)
    files = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    drop_from_page_cache(folder)
    ids = [0, 99_999, 5, 5]
    with (
        serve("--model", folder, *budget, metrics="127.0.0.1:0") as one,
        serve("--model", folder) as two,
    ):
        for server in (one, one, two):
            assert server.predict("m", request_for(ids))["outputs"]["f"] == weights_of(ids).tolist()
        metrics = one.metrics()
    labels = 'model="m",{}table="t",version="1"}}'
    for outcome in ("hit", "miss"):
        assert metrics["sparch_cache_lookups_total{" + labels.format(f'outcome="{outcome}",')] == 3
    planned = plan(folder, "--ram", budget[1])
    cache = metrics['sparch_planned_bytes{device="cpu",kind="cache",' + labels.format("")]
    assert cache == planned["tables"]["t"]["cache_bytes"]
    cpu = planned["devices"]["cpu"]
    assert (
        metrics["sparch_model_memory_bytes"]
        == cpu["total_bytes"] - cpu["buffer_bytes"]
        <= budget[1]
    )
    assert files == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_model_that_is_published_later_is_read_at_normal_priority(tmp_path):
    sparch("import", write_model(tmp_path / "source", rows=100_000), tmp_path / "m", "--table", "t")
    (tmp_path / "models/m").mkdir(parents=True)
    with serve("--model-repository", tmp_path / "models") as server:
        folder = (tmp_path / "m").rename(tmp_path / "models/m/1")
        call, request = (
            ("--target", server.target, "--model", "m", "-"),
            json.dumps(request_for([0])),
        )
        wait_until(lambda: run("sparch", "predict", *call, stdin=request).returncode == 0)
        drop_from_page_cache(folder)
        ids = range(0, 100_000, 50)
        assert server.predict("m", request_for(ids))["outputs"]["f"] == weights_of(ids).tolist()
        threads = {
            int(task.name): (task / "comm").read_text().strip()
            for task in Path(f"/proc/{server.process.pid}/task").iterdir()
        }
        assert not any(name.startswith("rocksdb") for name in threads.values())
        readers = [thread for thread, name in threads.items() if name == "ssd-online"]
        assert readers
        for reader in readers:
            assert os.getpriority(os.PRIO_PROCESS, reader) == os.getpriority(os.PRIO_PROCESS, 0)
            assert os.sched_getscheduler(reader) == os.sched_getscheduler(0)


@pytest.mark.parametrize("rule", ["REJECT", "SKIP", "ROW_ZERO", "MODULO"])
def test_sparse_ids_need_no_map_and_follow_the_rule_as_in_ram(tmp_path, rule):
    lookup = "default_id: 8" if rule == "MODULO" else "default_id: 7"
    ram = write_model(tmp_path / "ram", f"out_of_range: {rule}", ids=SPARSE, lookup=lookup)
    sparch("import", ram, tmp_path / "ssd", "--table", "t")
    assert plan(tmp_path / "ssd")["tables"]["t"]["id_map_bytes"] == 0
    with serve("--model", ram, "--model", tmp_path / "ssd", metrics="127.0.0.1:0") as server:
        assert (
            server.predict("ssd", request_for(SPARSE))["outputs"]["f"]
            == weights_of(range(5)).tolist()
        )
        request = json.dumps(request_for([7, [], [7, 8, -2], 2**33 + 7]))
        from_ram, from_ssd = (
            run("sparch", "predict", "--target", server.target, "--model", name, "-", stdin=request)
            for name in ("ram", "ssd")
        )
        assert (from_ssd.returncode != 0) == (rule == "REJECT")
        assert from_ssd.stdout.replace("ssd", "ram") == from_ram.stdout
        assert from_ssd.stderr == from_ram.stderr
        assert (
            server.metrics()['sparch_feature_out_of_range_ids_total{feature="f",model="ssd"}'] == 3
        )


def test_a_rule_that_needs_rows_which_were_not_imported_fails_at_load(tmp_path):
    sparch(
        "import",
        write_model(tmp_path / "source", "out_of_range: SKIP", ids=SPARSE),
        tmp_path / "m",
        "--table",
        "t",
    )
    config = tmp_path / "m/model.pbtxt"
    config.write_text(config.read_text().replace("SKIP", "MODULO"))
    assert "import the table again" in refusal(tmp_path / "m")


def test_rows_prints_either_part_from_a_file_and_from_ssd(tmp_path):
    source = write_model(tmp_path / "source", ids=SPARSE)
    sparch("import", source, tmp_path / "m", "--table", "t")
    for folder in (source, tmp_path / "m"):
        assert rows(folder, -1) == [{"id": -1, "weights": weights_of([1])[0].tolist()}]
        assert rows(folder, "--part", "state", 7)[0]["state"] == (-weights_of([2])[0]).tolist()
        assert rows(folder, "--hex", 7)[0]["weights"] == weights_of([2]).tobytes().hex()
        assert "has no id 8" in run("sparch", "rows", folder, "--table", "t", 8).stderr
        assert (
            "no optimizer state"
            in run("sparch", "rows", folder, "--table", "small", "--part", "state", 0).stderr
        )


def test_an_import_that_is_killed_leaves_no_model_and_carries_on(tmp_path):
    source, folder = write_model(tmp_path / "source", rows=2_000_000), tmp_path / "m"
    command = ["import", source, folder, "--table", "t"]
    with subprocess.Popen([BIN / "sparch", *command], stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: len(list(tmp_path.glob(".sparch-staging-m/*/*.sst"))) >= 2)
        process.kill()
    assert not folder.exists()
    first = min(tmp_path.glob(".sparch-staging-m/*/*.sst"))
    written = first.stat().st_mtime_ns
    assert "2000000 of 2000000 rows on SSD" in run("sparch", *command).stderr
    assert (folder / first.parent.name / first.name).stat().st_mtime_ns == written
    ids = range(0, 2_000_000, 9973)
    assert [row["weights"] for row in rows(folder, *ids)] == weights_of(ids).tolist()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "source"]


def test_damage_is_an_error_and_never_a_wrong_row(tmp_path):
    sparch("import", write_model(tmp_path / "source"), tmp_path / "m", "--table", "t")
    (file,) = (tmp_path / "m").glob("*/*.sst")
    data = file.read_bytes()
    file.write_bytes(data[:100] + bytes([data[100] ^ 1]) + data[101:])
    assert "checksum mismatch" in run("sparch", "rows", tmp_path / "m", "--table", "t", 0).stderr
    assert "checksum mismatch" in run("sparch", "verify", tmp_path / "m").stderr
    file.write_bytes(data[:-100])
    assert file.name in refusal(tmp_path / "m")


def test_what_cannot_be_imported_or_served_says_why(tmp_path):
    def error(name, *flags, **model):
        result = run(
            "sparch", "import", write_model(tmp_path / name, **model), tmp_path / "m", *flags
        )
        assert not (tmp_path / "m").exists()
        return result.stderr

    assert "name one with --table" in error("a")
    assert 'unknown table "x"' in error("b", "--table", "x")
    assert "id 5 is listed twice" in error("c", "--table", "t", ids=[5, 6, 5])
    assert "--redis must name" in error("d", settings="placement: REDIS")
    assert "on SSD" in error("g", "--redis", "127.0.0.1:1", settings="placement: SSD")
    assert "is mutable" in error("e", "--table", "t", settings="mutable: true")
    assert "`sparch import` makes" in refusal(tmp_path / "d")
    assert "can be mutable" in refusal(write_model(tmp_path / "f", "placement: SSD mutable: true"))


def test_quantize_keeps_an_imported_table_and_drops_the_state_of_others(tmp_path):
    source = write_model(tmp_path / "source")
    sparch("import", source, tmp_path / "m", "--table", "small")
    assert "is imported" in run("sparch", "quantize", tmp_path / "m", tmp_path / "q").stderr
    sparch("quantize", tmp_path / "m", tmp_path / "q", "--table", "t", "--format", "fp16")
    shutil.rmtree(tmp_path / "m")
    assert rows(tmp_path / "q", 3, table="small")[0]["weights"] == [1, 1]
    assert rows(tmp_path / "q", 3)[0]["weights"] == weights_of([3])[0].tolist()
    assert not plan(tmp_path / "q")["tables"]["t"]["optimizer_state_stored"]
