"""A watched repository, seen from outside: replies, status, health, metrics and the admin calls."""

import json
import shutil
import threading

import pytest
from loopback import wait_until
from programs import health, run, serve, sparch, write_stamped_model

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
