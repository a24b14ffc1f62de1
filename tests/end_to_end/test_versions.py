"""A watched repository, seen from outside: replies, status, health, metrics and the admin calls."""

import json
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import tritonclient.grpc as triton
from loopback import wait_until
from programs import health, run, serve, sparch, write_stamped_model
from stored_models import request_for, weights_of, write_model

import sparch as package

REQUEST = {"candidates": [{"f": 1}]}


def states(server):
    status = json.loads(sparch("status", "--target", server.target, "--json"))
    return {(v["model"], int(v["version"])): v["state"] for v in status["versions"]}


@pytest.mark.parametrize("program", ["sparch-server", "sparch-server-simulated"])
def test_swaps_under_traffic_give_no_error_and_no_mixture(tmp_path, program):
    write_stamped_model(tmp_path / "m/1", 1)
    with (
        serve("--model-repository", tmp_path, "--poll-interval", "0.01", program=program) as server,
        package.Client(server.target, retries=0) as client,
    ):
        seen, done = [], threading.Event()

        def call():
            while not done.wait(0.001):
                try:
                    reply = client.predict("m", None, {"f": [1]})
                    seen.append((reply.version, set(reply["out"].flat)))
                except package.Error as error:
                    seen.append((error, None))

        callers = [threading.Thread(target=call) for _ in range(3)]
        for caller in callers:
            caller.start()
        try:
            for version in range(2, 22):
                write_stamped_model(tmp_path / f"m/{version}", version)
                wait_until(lambda version=version: seen and seen[-1][0] == version)
        finally:
            done.set()
        for caller in callers:
            caller.join()
        assert [each for each in seen if each[1] != {each[0]}] == []
        wait_until(lambda: client.models() == {"m": [20, 21]})
        assert client.predict("m", None, {"f": [1]}, version=20)["out"][0, 0] == 20
        shutil.rmtree(tmp_path / "m/21")
        wait_until(lambda: seen and client.predict("m", None, {"f": [1]}).version == 20)


def test_an_idle_server_reads_none_of_its_many_models_again(tmp_path):
    count = 300
    for number in range(count):
        write_stamped_model(tmp_path / f"m{number}/1", number)
    with (
        serve("--model-repository", tmp_path, "--poll-interval", "0.01") as server,
        package.Client(server.target) as client,
    ):

        def reads():
            return int(Path(f"/proc/{server.process.pid}/io").read_text().split()[5])

        assert client.predict("m299", None, {"f": [1]})["out"][0, 0] == 299
        before = reads()
        # Each new model takes at least two looks at the whole repository.
        for name in "abc":
            write_stamped_model(tmp_path / name / "1", 1)
            wait_until(lambda name=name: f'loaded model "{name}"' in server.log)
        assert reads() - before < 2 * count


def test_a_half_copied_version_shows_and_then_loads(tmp_path):
    write_stamped_model(tmp_path / "m/1", 1)
    write_stamped_model(tmp_path / "flat", 1)
    flags = "--model-repository", tmp_path, "--poll-interval", "0.01"
    with serve(*flags, metrics="127.0.0.1:0") as server:
        assert "belong in a folder named for their version" in server.log
        tables = write_stamped_model(tmp_path / "m/.2", 2) / "tables.safetensors"
        whole = tables.read_bytes()
        tables.write_bytes(whole[:-9])
        tables.parent.rename(tmp_path / "m/2")
        wait_until(lambda: states(server) == {("m", 2): "FAILED", ("m", 1): "READY"})
        assert "tables.safetensors" in sparch("status", "--target", server.target)
        metrics = server.metrics()
        assert metrics['sparch_model_state{model="m",state="failed",version="2"}'] == 1
        assert metrics['sparch_model_loads_total{model="m",outcome="failure"}'] == 1
        assert (
            metrics['sparch_model_version{model="m"}']
            == server.predict("m", REQUEST)["version"]
            == 1
        )
        (tmp_path / "m/2/tables.safetensors").write_bytes(whole)
        wait_until(lambda: server.metrics()['sparch_model_version{model="m"}'] == 2)
        assert not any('state="failed"' in series for series in server.metrics())


def test_a_server_with_nothing_to_serve_is_live_but_not_ready(tmp_path):
    write_stamped_model(tmp_path / "m/1", 1, rows=100_000)
    with serve("--model-repository", tmp_path, "--memory-budget", "1MiB") as server:
        assert states(server) == {("m", 1): "NO_ROOM"}
        assert health(server.target, "liveness", "") == ["SERVING", "NOT_SERVING"]
        write_stamped_model(tmp_path / "m/2", 2)
        wait_until(lambda: health(server.target, "") == ["SERVING"])
        assert health(server.target, "m", "sparch.v1.Inference") == ["SERVING"] * 2


def test_a_server_whose_repository_turns_empty_is_not_ready(tmp_path):
    write_stamped_model(tmp_path / "m/1", 1)
    with serve("--model-repository", tmp_path, "--poll-interval", "0.01") as server:
        (tmp_path / "m").rename(tmp_path / ".m")
        wait_until(lambda: states(server) == {})
        assert health(server.target, "liveness", "") == ["SERVING", "NOT_SERVING"]
        wait_until(lambda: "no longer lists any model" in server.log)
        (tmp_path / ".m").rename(tmp_path / "m")
        wait_until(lambda: health(server.target, "") == ["SERVING"])


@pytest.fixture
def on_ssd(tmp_path):
    """A folder with a table on SSD, and a copy in which 0.5% of its file is zeroed."""
    whole, damaged = tmp_path / "whole", tmp_path / "damaged"
    source = write_model(tmp_path / "source", "cache_bytes: 100000", rows=50_000)
    sparch("import", source, whole, "--table", "t")
    shutil.copytree(whole, damaged)
    (file,) = damaged.glob("*/*.sst")
    size = file.stat().st_size
    with file.open("r+b") as opened:
        opened.seek(size // 2)
        opened.write(bytes(size // 200))
    return whole, damaged


@pytest.mark.parametrize("budget", ["1GiB", 250_000])
def test_a_version_with_a_damaged_ssd_file_displaces_nothing(tmp_path, on_ssd, budget):
    whole, damaged = on_ssd
    model = tmp_path / "models/m"
    for version in (1, 2):
        shutil.copytree(whole, model / str(version))
    flags = "--model-repository", model.parent, "--poll-interval", "0.01"
    with serve(*flags, "--memory-budget", budget) as server:
        damaged.rename(model / "3")
        expected = {("m", 3): "FAILED", ("m", 2): "READY", ("m", 1): "READY"}
        wait_until(lambda: states(server) == expected)
        assert "checksum mismatch" in sparch("status", "--target", server.target)
        ids = range(0, 50_000, 100)
        assert server.predict("m", request_for(ids))["outputs"]["f"] == weights_of(ids).tolist()
        assert "unloading" not in server.log
        whole.rename(model / "4")
        wait_until(lambda: "unloading" in server.log)
        assert ("to make room" in server.log) == (budget != "1GiB")


def test_the_check_of_ssd_files_can_be_turned_off(on_ssd):
    with serve("--model", on_ssd[1], "--no-verify-ssd") as server:
        assert states(server) == {("damaged", 1): "READY"}


def test_only_ssd_files_are_opened_again_when_the_same_bytes_replace_them(tmp_path, on_ssd):
    folder = tmp_path / "models/m/1"
    shutil.copytree(on_ssd[0], folder)
    flags = "--model-repository", tmp_path / "models", "--enable-admin"
    with serve(*flags, metrics="127.0.0.1:0") as server:

        def count_loads():
            sparch("load", "--target", server.target, "--model", "m")
            return server.metrics()['sparch_model_loads_total{model="m",outcome="success"}']

        def replace(pattern):
            for path in list(folder.glob(pattern)):
                shutil.copyfile(path, tmp_path / "copy").replace(path)

        for path in folder.rglob("*"):
            path.chmod(0o700)
        assert count_loads() == 1
        replace("*.safetensors")
        replace("model.pbtxt")
        assert count_loads() == 1
        replace("*/*.sst")
        assert count_loads() == 2


@pytest.mark.may_skip
def test_a_folder_in_another_container_loads_through_proc(tmp_path):
    source, mount = write_stamped_model(tmp_path / "source", 7), tmp_path / "mount"
    mount.mkdir()
    script = 'mount -t tmpfs tmpfs "$1" && cp -r "$0" "$1/model" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, source, mount]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as container:
        if not container.stdout.readline():
            pytest.skip("this host does not allow a private tmpfs")
        folder = tmp_path / "models/m/1"
        folder.parent.mkdir(parents=True)
        folder.symlink_to(f"/proc/{container.pid}/root{mount}/model")
        with serve("--model-repository", tmp_path / "models") as server:
            assert server.predict("m", REQUEST)["outputs"]["out"][0][0] == 7
        (folder / "tables.safetensors").unlink()
        (folder / "tables.safetensors").symlink_to(source / "tables.safetensors")
        assert "leaves the model folder" in run("sparch", "verify", folder).stderr


def test_no_model_is_ready_while_the_server_stops(tmp_path):
    with serve("--model", write_stamped_model(tmp_path / "m", 1), "--stop-delay", "2") as server:
        options = [("grpc.enable_http_proxy", 0)]
        with triton.InferenceServerClient(server.target, channel_args=options) as client:
            assert client.is_model_ready("m")
            server.process.terminate()
            wait_until(lambda: not client.is_server_ready())
            assert not client.is_model_ready("m")
        server.process.wait()


def test_admin_calls_are_off_until_enabled(server):
    result = run("sparch", "unload", "--target", server.target, "--model", "ranker")
    assert result.returncode == 1
    assert "--enable-admin" in result.stderr
    assert states(server) == {("ranker", 1): "READY"}


def test_admin_calls_take_their_own_listener_and_token(tmp_path):
    repository, token, admin = tmp_path / "models", tmp_path / "token", f"unix:{tmp_path}/admin"
    for version in (1, 2):
        write_stamped_model(repository / f"m/{version}", version)
    token.write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    (tmp_path / "wrong").write_text("s3creT")
    flags = "--enable-admin", "--admin-listen", admin, "--admin-token-file", token
    with serve("--model-repository", repository, "--poll-interval", "3600", *flags) as server:

        def call(verb, *more, target=admin):
            return run("sparch", verb, "--target", target, "--model", "m", *more)

        assert (
            "--admin-listen" in call("unload", "--token-file", token, target=server.target).stderr
        )
        assert "needs the server's admin token" in call("unload").stderr
        assert "token is wrong" in call("unload", "--token-file", tmp_path / "wrong").stderr
        assert "UNLOADED" in call("unload", "--token-file", token, "--model-version", 2).stdout
        assert server.predict("m", REQUEST)["version"] == 1
        write_stamped_model(repository / "m/3", 3)
        assert call("load", "--token-file", token).returncode == 0
        assert server.predict("m", REQUEST)["version"] == 3
        (repository / "m/4").mkdir()
        assert "model.pbtxt" in call("load", "--token-file", token).stderr
