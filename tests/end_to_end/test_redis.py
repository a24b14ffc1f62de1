import concurrent.futures
import contextlib
import re
import signal
import socket
import socketserver
import threading

import numpy as np
import pytest
import redis_cluster
from loopback import free_ports, freeze, wait_until
from programs import LOCAL, health, run, serve, sparch
from stored_models import rows, weights_of, write_model

from sparch import Client, DeadlineExceeded, Error, Unavailable

IDS = [i * 2**33 - 5 for i in range(600)]
WEIGHTS = weights_of(range(600))


@pytest.fixture
def cluster():
    with redis_cluster.cluster() as running:
        yield running


def put(tmp_path, nodes, *flags, name="m"):
    """Without a cache, and with a rule that would turn a lost row into zeros."""
    source = tmp_path / f"{name}-source"
    if not source.exists():
        write_model(source, "cache_bytes: 0 out_of_range: SKIP", ids=IDS)
    sparch("import", source, tmp_path / name, "--table", "t", "--redis", nodes, *flags)
    return tmp_path / name


@contextlib.contextmanager
def reader(*flags, timeout=10):
    with serve(*flags) as server, Client(server.target, retries=0, timeout=timeout) as client:
        yield lambda ids=IDS, model="m": client.predict(model, {}, {"f": ids}, outputs=["f"])["f"]


def works(read):
    try:
        assert np.array_equal(read(), WEIGHTS)
    except Unavailable:
        return False
    return True


def replicate(replica, primary):
    wait_until(
        lambda: replica.call("cluster", "replicate", primary.call("cluster", "myid")) == "OK"
    )
    wait_until(lambda: replica.call("dbsize") == primary.call("dbsize"))


def edit_config(folder, old, new):
    config = folder / "model.pbtxt"
    config.write_text(config.read_text().replace(old, new))


def sent_bytes(cluster):
    stats = (node.call("info", "stats") for node in cluster.nodes)
    return sum(int(re.search(r"total_net_output_bytes:(\d+)", text)[1]) for text in stats)


def test_replicas_share_a_table_that_is_spread_and_only_its_weights_travel(tmp_path, cluster):
    folder = put(tmp_path, cluster.nodes[0].address)
    assert all(int(node.call("dbsize")) > 50 for node in cluster.nodes)
    assert rows(folder, "--part", "state", IDS[3])[0]["state"] == (-WEIGHTS[3]).tolist()
    with reader("--model", folder) as one, reader("--model", folder) as two:
        assert works(two)
        assert not one([12345]).any()
        before = sent_bytes(cluster)
        assert np.array_equal(one(IDS * 5), np.tile(WEIGHTS, (5, 1)))
        # Each row once: 32 bytes of weights and 7 of framing, but not its 32 of state.
        assert 600 * 39 <= sent_bytes(cluster) - before < 600 * 55


def test_a_fetch_of_many_pieces_and_a_version_that_waits_for_its_node(tmp_path, cluster):
    source, folder = write_model(tmp_path / "source", rows=9000), tmp_path / "models/m/1"
    command = "import", source, folder, "--table", "t", "--redis", cluster.addresses
    sparch(*command)
    assert "exists" in run("sparch", *command).stderr
    cluster.nodes[0].call("save")
    cluster.nodes[0].kill()
    with (
        serve("--model-repository", tmp_path / "models") as server,
        Client(server.target) as client,
    ):
        assert health(server.target, "") == ["NOT_SERVING"]
        cluster.nodes[0].start()
        wait_until(lambda: health(server.target, "") == ["SERVING"])
        for ids in (range(0, 9000, 3), range(9000)):
            assert np.array_equal(
                client.predict("m", {}, {"f": list(ids)}, outputs=["f"])["f"], weights_of(ids)
            )


def test_versions_have_their_own_keys(tmp_path, cluster):
    write_model(tmp_path / "n-source", ids=IDS[::-1])
    folders = [put(tmp_path, cluster.addresses, name=name) for name in ("m", "n")]
    with reader("--model", folders[0], "--model", folders[1]) as read:
        assert works(read)
        assert np.array_equal(read(model="n"), WEIGHTS[::-1])


def test_a_dead_node_is_unavailable_and_so_is_one_that_comes_back_empty(tmp_path, cluster):
    with reader("--model", put(tmp_path, cluster.addresses)) as read:
        node = cluster.nodes[1]
        for saved in (True, False):
            assert works(read)
            node.call("save" if saved else "flushall")
            node.call("save")
            node.kill()
            for _ in range(3):
                with pytest.raises(Unavailable, match=node.address):
                    read()
            node.start()
            cluster.wait_until_ok()
            if not saved:
                with pytest.raises(Unavailable, match="lacks some of the table's rows"):
                    read()
                put(tmp_path, cluster.addresses, "--refill")
            wait_until(lambda: works(read))


def test_a_silent_node_fails_within_the_deadline_and_stalls_no_other_model(tmp_path, cluster):
    folder, near = put(tmp_path, cluster.addresses), write_model(tmp_path / "near", ids=IDS)
    edit_config(folder, "store {", "store { redis_timeout_ms: 60000")
    flags = (
        "--model",
        folder,
        "--model",
        near,
        "--max-reply-memory",
        "340KiB",
        "--threads",
        1,
        "--max-queued-requests",
        4,
    )
    with reader(*flags, timeout=4) as read, concurrent.futures.ThreadPoolExecutor(8) as pool:
        freeze(cluster.nodes[2].process)
        calls = [pool.submit(read) for _ in range(8)]
        # The rows of four fit, and those wait; the others are refused at once.
        wait_until(lambda: sum(call.done() for call in calls) >= 4)
        waiting = [call for call in calls if not call.done()]
        assert np.array_equal(read(model="near"), WEIGHTS)
        assert [call.done() for call in waiting] == [False] * 4
        for call in waiting:
            with pytest.raises(Unavailable, match=f"{cluster.nodes[2].address}: no reply"):
                call.result()
        assert all(isinstance(call.exception(), Error) for call in calls)
        cluster.nodes[2].process.send_signal(signal.SIGCONT)
        wait_until(lambda: works(read))


def test_a_silent_node_times_out_without_a_deadline(tmp_path, cluster):
    folder = put(tmp_path, cluster.addresses)
    freeze(cluster.nodes[0].process)
    assert "no reply in 1000 ms" in run("sparch", "rows", folder, "--table", "t", 0).stderr


def test_it_follows_a_slot_as_it_migrates_and_a_failover(tmp_path):
    with (
        redis_cluster.cluster(spares=1) as cluster,
        reader("--model", put(tmp_path, cluster.addresses)) as read,
    ):
        old, new, _, spare = cluster.nodes
        old_id, new_id = (node.call("cluster", "myid") for node in (old, new))
        slot = old.call("cluster", "keyslot", old.call("randomkey"))
        keys = old.call("cluster", "getkeysinslot", slot, 1000).split()
        assert new.call("cluster", "setslot", slot, "importing", old_id) == "OK"
        assert old.call("cluster", "setslot", slot, "migrating", new_id) == "OK"
        for some in (keys[::2], keys[1::2]):
            assert old.call("migrate", "127.0.0.1", new.port, "", 0, 5000, "keys", *some) == "OK"
            assert works(read)
        assert "errorstat_ASK" in old.call("info", "errorstats")
        for node in (new, old):
            assert node.call("cluster", "setslot", slot, "node", new_id) == "OK"
        assert works(read)

        replicate(spare, old)
        old.kill()
        assert not works(read)
        assert spare.call("cluster", "failover", "takeover") == "OK"
        wait_until(lambda: works(read))


@pytest.mark.parametrize("masters", [0, 3])
def test_it_logs_in(tmp_path, monkeypatch, masters):
    with redis_cluster.cluster(masters, password="open sesame") as cluster:
        for node in cluster.nodes:
            node.call(
                "acl",
                "setuser",
                "ranker",
                "on",
                ">read only",
                "~sparch:*",
                "+getrange",
                "+exists",
                "+asking",
            )
        monkeypatch.setenv("SPARCH_REDIS_PASSWORD", "open sesame")
        folder = put(tmp_path, cluster.addresses)
        for password, why in (("", "needs SPARCH_REDIS_PASSWORD"), ("wrong one", "it rejected")):
            monkeypatch.setenv("SPARCH_REDIS_PASSWORD", password)
            error = run("sparch", "rows", folder, "--table", "t", 0).stderr
            assert why in error
            assert "wrong one" not in error
        monkeypatch.setenv("SPARCH_REDIS_USER", "ranker")
        monkeypatch.setenv("SPARCH_REDIS_PASSWORD", "read only")
        with reader("--model", folder) as read:
            for node in cluster.nodes:
                node.call("client", "kill", "user", "ranker")
            assert works(read)


def wait_for_new_primary(nodes, primary):
    line = re.compile(rf"{primary.address}@\S+ \S*master .* \d+-\d+")
    wait_until(lambda: all(line.search(node.call("cluster", "nodes")) for node in nodes))


def test_it_leaves_a_primary_that_was_replaced_and_removed(tmp_path):
    with (
        redis_cluster.cluster(spares=1) as cluster,
        reader("--model", put(tmp_path, cluster.addresses)) as read,
    ):
        old, *others, spare = cluster.nodes
        assert works(read)
        replicate(spare, old)
        assert spare.call("cluster", "failover", "takeover") == "OK"
        wait_for_new_primary(cluster.nodes, spare)
        spare.call("--cluster", "del-node", spare.address, old.call("cluster", "myid"))
        assert old.call("get", "key").startswith("CLUSTERDOWN")
        assert all("cluster_state:ok" in node.call("cluster", "info") for node in others)
        assert works(read)
        # The removed node is also the first that a new server asks.
        with reader("--model", tmp_path / "m") as new:
            assert works(new)


def test_it_leaves_a_frozen_primary_although_no_call_lasts_until_the_timeout(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARCH_REDIS_PASSWORD", "secret")
    with redis_cluster.cluster(spares=1, password="secret") as cluster:
        folder = put(tmp_path, cluster.addresses)
        edit_config(folder, "store {", "store { redis_timeout_ms: 600000")
        old, *others, spare = cluster.nodes
        replicate(spare, old)
        with reader("--model", folder, timeout=0.5) as read:

            def in_time():
                with contextlib.suppress(DeadlineExceeded):
                    return works(read)

            wait_until(in_time)
            freeze(old.process)
            # The other nodes still name it, so the client connects again and waits to log in.
            assert not any(in_time() for _ in range(3))
            assert spare.call("cluster", "failover", "takeover") == "OK"
            wait_for_new_primary(others, spare)
            wait_until(in_time)


class TryAgain(socketserver.StreamRequestHandler):
    """Simulated, because Redis gives this answer only to commands that have several keys."""

    def handle(self):
        with contextlib.suppress(ConnectionError):
            for line in self.rfile:
                if line.startswith(b"*"):
                    self.wfile.write(b"-TRYAGAIN Multiple keys request during rehashing\r\n")


def spoil(node, fault, stack):
    """Makes a single server answer with `fault`."""
    if fault == "LOADING":
        # It answers between keys, once it has loaded 1,024 more bytes.
        node.call("config", "set", "rdbcompression", "no")
        node.call("eval", "for i = 1, 5000 do redis.call('setrange', i, 1024, 'x') end", 0)
        node.call("save")
        node.kill()
        slow = "--key-load-delay", 10_000, "--loading-process-events-interval-bytes", 1024
        node.start(*slow, until=fault)
    elif fault == "MASTERDOWN":
        node.call("config", "set", "replica-serve-stale-data", "no")
        node.call("replicaof", "127.0.0.1", *free_ports(1))
    elif fault == "max number of clients":
        only = stack.enter_context(socket.create_connection(("127.0.0.1", node.port)))
        only.sendall(f"auth '{node.password}'\r\nconfig set maxclients 1\r\n".encode())
        with only.makefile("rb") as replies:
            assert [replies.readline() for _ in range(2)][1] == b"+OK\r\n"
    else:
        node.kill()
    if fault == "TRYAGAIN":
        server = stack.enter_context(socketserver.TCPServer(("127.0.0.1", 0), TryAgain))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        stack.callback(server.shutdown)
        return f"127.0.0.1:{server.server_address[1]}"
    return node.address


@pytest.mark.parametrize(
    ("fault", "password"),
    [
        ("LOADING", ""),
        ("MASTERDOWN", ""),
        ("TRYAGAIN", ""),
        ("Connection refused", ""),
        ("max number of clients", ""),
        ("max number of clients", "right"),
    ],
)
def test_a_bad_first_node_is_passed_over_and_alone_gives_its_own_reason(
    tmp_path, monkeypatch, fault, password
):
    monkeypatch.setenv("SPARCH_REDIS_PASSWORD", password)
    with (
        redis_cluster.cluster(0, spares=1, password=password) as servers,
        contextlib.ExitStack() as stack,
    ):
        good = servers.nodes[0].address
        bad = spoil(servers.nodes[1], fault, stack)
        folder = put(tmp_path, f"{bad},{good}")
        assert rows(folder, IDS[3])[0]["weights"] == WEIGHTS[3].tolist()
        edit_config(folder, good, bad)
        assert re.search(
            f"{bad}: .*{fault}", run("sparch", "rows", folder, "--table", "t", 0).stderr
        )


def test_any_number_of_silent_first_nodes_is_passed_over(tmp_path):
    with redis_cluster.cluster(0) as server, contextlib.ExitStack() as stack:
        folder = put(tmp_path, server.addresses)
        silent = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        first = "".join(f' redis: "127.0.0.1:{each.getsockname()[1]}"' for each in silent)
        edit_config(folder, "store {", "store { redis_timeout_ms: 300" + first)
        assert rows(folder, IDS[3])[0]["weights"] == WEIGHTS[3].tolist()


def test_raw_ids_are_refused_while_any_node_may_evict_them(tmp_path, cluster):
    folder, node = put(tmp_path, cluster.addresses), cluster.nodes[2]
    why = f"{node.address} has maxmemory-policy allkeys-lru"
    with reader("--model", folder) as read:
        node.call("config", "set", "maxmemory-policy", "allkeys-lru")
        assert works(read)
        # One row goes, as if it were evicted, and its bucket's marker stays.
        node.call("del", node.call("keys", "*}i*").split()[0])
        with pytest.raises(Unavailable, match=why):
            read()
        assert why in run("sparch-server", "--model", folder, *LOCAL).stderr
        again = tmp_path / "m-source", tmp_path / "n", "--table", "t", "--redis", cluster.addresses
        assert why in run("sparch", "import", *again).stderr
        assert not (tmp_path / "n").exists()

        node.call("config", "set", "maxmemory-policy", "volatile-lru")
        with pytest.raises(Unavailable, match="--refill"):
            read()
        put(tmp_path, cluster.addresses, "--refill")
        assert works(read)
        assert not read([12345]).any()


def test_an_import_fails_if_redis_evicts_its_rows(tmp_path):
    source = write_model(tmp_path / "source", rows=50_000)
    with redis_cluster.cluster(0) as server:
        command = "import", source, tmp_path / "m", "--table", "t", "--redis", server.addresses
        server.nodes[0].call("config", "set", "maxmemory-policy", "allkeys-lru", "maxmemory", "4mb")
        assert "evicted some of the rows" in run("sparch", *command).stderr
        assert not (tmp_path / "m").exists()
        # A table that is keyed by row number notices any later eviction, so it may use the policy.
        server.nodes[0].call("config", "set", "maxmemory", 0)
        sparch(*command)
        assert rows(tmp_path / "m", 7)[0]["weights"] == WEIGHTS[7].tolist()


def test_it_warns_if_it_cannot_read_the_eviction_policy(tmp_path):
    with redis_cluster.cluster(0) as server:
        server.nodes[0].call("acl", "setuser", "default", "-info")
        folder = put(tmp_path, server.addresses)
        with serve("--model", folder) as served, Client(served.target) as client:
            assert (
                f"cannot read the maxmemory-policy of Redis node {server.addresses}" in served.log
            )
            assert not client.predict("m", {}, {"f": [12345]}, outputs=["f"])["f"].any()
