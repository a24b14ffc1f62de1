"""Three replicas behind a client's balancing. One is killed, and one drained, under load."""

import contextlib
import itertools
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from loopback import wait_until
from programs import BIN, Server, health, serve, write_stamped_model

import sparch


@pytest.fixture
def replicas(tmp_path):
    """Each answers with its own number."""
    with contextlib.ExitStack() as stack:
        servers = []
        for number in range(3):
            model = write_stamped_model(tmp_path / str(number) / "ranker", number)
            flags = "--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0", "--stop-delay=0.2"
            command = [BIN / "sparch-server", "--model", model, *flags]
            process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            servers.append(Server(process))
        wait_until(lambda: all(health(each.target, "") == ["SERVING"] for each in servers))
        yield servers


@pytest.fixture(params=["a list", "one name"])
def target(request, replicas):
    """gRPC treats an ipv4: name as it does a headless service's: one channel, many addresses."""
    return "ipv4:" * (request.param == "one name") + ",".join(each.target for each in replicas)


def kill_one_and_drain_one(replicas, load_is_running):
    def wait_for_traffic(servers):
        def served(server):
            return server.metrics()['sparch_requests_total{code="OK",model="ranker"}']

        for server in servers:
            goal = served(server) + 20
            wait_until(lambda s=server, goal=goal: served(s) >= goal or not load_is_running())

    wait_for_traffic(replicas)
    replicas[0].process.kill()
    wait_for_traffic(replicas[1:])
    replicas[1].process.terminate()
    assert replicas[1].process.wait(60) == 0
    wait_for_traffic(replicas[2:])


def test_no_call_of_the_python_client_fails(replicas, target):
    done = threading.Event()

    def call(client):
        answered = set()
        while not done.is_set():
            answered.update(client.predict("ranker", None, {"f": [1] * 64})["out"].flat)
        return answered

    # In a string, commas would part the name.
    targets = [target] if target.startswith("ipv4:") else target
    with sparch.Client(targets) as client, ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(call, client) for _ in range(4)]
        try:
            kill_one_and_drain_one(replicas, lambda: not any(each.done() for each in callers))
        finally:
            done.set()
        assert set().union(*(each.result() for each in callers)) == {0, 1, 2}


def test_no_row_of_a_scoring_job_is_lost(replicas, tmp_path):
    done = threading.Event()
    targets = ",".join(each.target for each in replicas)
    flags = "--target", targets, "--model=ranker", "--keep=row", "--outputs=f@a"
    command = [BIN / "sparch", "score", "-", "--output", tmp_path / "scores.jsonl", *flags]

    def feed(pipe):
        with pipe:
            pipe.write("row,f\n")
            for row in itertools.count():
                if done.is_set():
                    return row
                pipe.write(f"{row},1\n")
        return None

    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as job,
        ThreadPoolExecutor(1) as pool,
    ):
        fed = pool.submit(feed, job.stdin)
        try:
            kill_one_and_drain_one(replicas, lambda: job.poll() is None)
        finally:
            done.set()
    assert job.returncode == 0
    rows = [json.loads(line) for line in (tmp_path / "scores.jsonl").read_text().splitlines()]
    assert [int(each["row"]) for each in rows] == list(range(fed.result()))
    assert {each["f@a"][0] for each in rows} == {0, 1, 2}


def test_a_new_client_does_not_wait_because_an_old_one_found_the_server_down(tmp_path):
    folder = write_stamped_model(tmp_path / "m", 1)
    with serve("--model", folder) as server:
        target = server.target
    with sparch.Client(target, retries=3) as old:
        with pytest.raises(sparch.Unavailable):
            old.metadata("m")
        with serve("--model", folder, listen=target), sparch.Client(target, retries=0) as new:
            assert new.metadata("m").version == 1
