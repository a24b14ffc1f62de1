"""The listeners: more connections than the server may have open files, and kinds of address."""

import contextlib
import gzip
import http.client
import os
import re
import resource
import socket
import subprocess
import time
import urllib.parse
from pathlib import Path

import pytest
from loopback import free_ports, wait_until
from programs import BIN, LOCAL, Server, get, serve
from programs import sparch as cli
from stored_models import weights_of, write_model

import sparch

LIMIT, CONNECTIONS = 1024, 1050


@pytest.fixture(scope="module", autouse=True)
def room_for_the_connections():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def limit_open_files(server, soft):
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (soft, LIMIT))


def connect(target):
    if not target.startswith("unix:"):
        host, port = target.rsplit(":", 1)
        return socket.create_connection((host.strip("[]"), int(port)), timeout=60)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(target.removeprefix("unix:"))
    return connection


@contextlib.contextmanager
def connections(target, count):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(connect(target)) for _ in range(count)]


def metrics_target(server):
    return urllib.parse.urlsplit(server.metrics_url).netloc


def cpu_seconds(server):
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class Listeners:
    """The inference, admin and metrics listeners of a server."""

    def __init__(self, server, client_flags):
        self.server, self.client_flags = server, client_flags
        self.grpc = server.target, re.search(r"serving admin calls on (.*)", server.log)[1]

    def check_that_all_answer(self):
        for target in self.grpc:
            command = [BIN / "sparch", "status", "--target", target, *self.client_flags]
            wait_until(lambda c=command: subprocess.call(c, stdout=subprocess.DEVNULL) == 0)
        assert self.server.metrics()["sparch_ready"] == 1


@contextlib.contextmanager
def listeners(model, folder, family="tcp", tls=False):
    listen, admin = (
        f"unix:{folder}/{name}" if family == "unix" else "127.0.0.1:0" for name in "ab"
    )
    flags, client_flags = ["--model", model, "--admin-listen", admin], []
    if tls:
        make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc"
        files = "-subj /CN=ranker.test -keyout key -out crt"
        subprocess.run(f"{make} {files}".split(), cwd=folder, check=True, capture_output=True)
        flags += ["--tls-cert", folder / "crt", "--tls-key", folder / "key"]
        client_flags = ["--tls-ca", folder / "crt", "--tls-server-name", "ranker.test"]
    with serve(*flags, listen=listen, metrics="127.0.0.1:0") as server:
        yield Listeners(server, client_flags)


def test_the_soft_limit_is_raised(model):
    shell = "sh", "-c", f'ulimit -Sn 256 && ulimit -Hn {LIMIT} && exec "$@"', "sh"
    command = [*shell, BIN / "sparch-server", *LOCAL, "--model", model]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            Server(process)
            assert resource.prlimit(process.pid, resource.RLIMIT_NOFILE) == (LIMIT, LIMIT)
        finally:
            process.kill()


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("family", ["tcp", "unix"])
def test_every_listener_recovers_from_too_many_connections(model, tmp_path, family, tls):
    with listeners(model, tmp_path, family, tls) as each:
        limit_open_files(each.server, LIMIT)
        for target in each.grpc:
            with connections(target, CONNECTIONS) as opened:
                # The last is closed at once, so that a client can go elsewhere.
                assert opened[-1].recv(1) == b""
            each.check_that_all_answer()
        with connections(metrics_target(each.server), CONNECTIONS):
            pass
        each.check_that_all_answer()
    assert f"share of the limit of {LIMIT} open files" in each.server.log


def test_with_no_descriptor_left_the_listeners_wait_and_do_not_spin(model, tmp_path):
    with listeners(model, tmp_path) as each, contextlib.ExitStack() as stack:
        server = each.server
        limit_open_files(server, 3)
        for target in (*each.grpc, metrics_target(server)):
            stack.enter_context(connect(target))
        wait_until(lambda: server.log.count("accept: Too many open files") >= 3)
        cpu, start = cpu_seconds(server), time.monotonic()
        time.sleep(0.5)
        assert cpu_seconds(server) - cpu < (time.monotonic() - start) / 4
        limit_open_files(server, LIMIT)
        each.check_that_all_answer()


def test_connections_leave_descriptors_for_a_table_on_ssd_and_for_scrapes(tmp_path):
    cli("import", write_model(tmp_path / "source"), tmp_path / "stored", "--table", "t")
    write_model(tmp_path / "models/m/1")
    with (
        serve("--model-repository", tmp_path / "models", metrics="127.0.0.1:0") as server,
        sparch.Client(server.target) as client,
    ):
        assert client.models() == {"m": [1]}
        limit_open_files(server, LIMIT)
        with connections(server.target, CONNECTIONS) as opened:
            assert opened[-1].recv(1) == b""
            (tmp_path / "stored").rename(tmp_path / "models/m/2")
            wait_until(lambda: server.metrics()['sparch_model_version{model="m"}'] == 2)
            outputs = client.predict("m", None, {"f": [7]}, outputs=["f"])
            assert (outputs.version, outputs["f"].tolist()) == (2, weights_of([7]).tolist())


def test_a_socket_file_is_taken_over_from_a_dead_server_and_removed_at_the_end(model, tmp_path):
    path = tmp_path / "socket"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    with serve("--model", model, listen=f"unix:{path}") as server:
        cli("status", "--target", server.target)
    assert not path.exists()


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.may_skip
@pytest.mark.skipif(not has_ipv6(), reason="this machine has no ::1")
def test_calls_and_metrics_are_served_on_ipv6(model):
    with serve("--model", model, listen="[::1]:0", metrics="[::1]:0") as server:
        assert server.metrics_url.startswith("http://[::1]:")
        assert server.metrics()["sparch_ready"] == 1
        cli("status", "--target", server.target)


def test_a_name_is_served_on_each_of_its_addresses(model):
    (port,) = free_ports(1)
    hosts = {each[4][0] for each in socket.getaddrinfo("localhost", port)}
    with serve("--model", model, listen=f"localhost:{port}"):
        for host in hosts if has_ipv6() else hosts - {"::1"}:
            cli("status", "--target", f"[{host}]:{port}" if ":" in host else f"{host}:{port}")


def test_the_metrics_listener_speaks_http(model):
    with serve("--model", model, metrics="127.0.0.1:0") as server:

        def fetch(method, path, **headers):
            with contextlib.closing(http.client.HTTPConnection(metrics_target(server))) as opened:
                opened.request(method, path, headers=headers)
                reply = opened.getresponse()
                return reply.status, reply.getheader("Content-Encoding"), reply.read()

        status, encoding, body = fetch("GET", "/metrics?x=1", **{"accept-encoding": "br, gzip"})
        assert (status, encoding) == (200, "gzip")
        assert b"\nsparch_ready 1\n" in gzip.decompress(body)
        assert fetch("GET", "/other") == (404, None, b"")
        assert fetch("DELETE", "/metrics") == (405, None, b"")
        with connections(metrics_target(server), 2) as (wrong, _silent):
            wrong.sendall(b"nonsense\r\n\r\n")
            assert wrong.recv(100).startswith(b"HTTP/1.1 400 ")
            assert "\nexposer_scrapes_total 1\n" in get(server.metrics_url)
