"""A real Redis Cluster on loopback. As a program, it runs its arguments beside one."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from loopback import free_ports, wait_until

# Debian's redis-server is a link to this program of redis-tools, which starts no service.
NAMES = os.environ.get("SPARCH_REDIS_SERVER", "redis-server"), "valkey-server", "redis-check-rdb"


class Node:
    def __init__(self, folder, ports, password, clustered):
        folder.mkdir()
        self.port, self.bus_port = ports
        self.address = f"127.0.0.1:{self.port}"
        self.password = password
        self.flags = ["--bind", "127.0.0.1", "--port", self.port, "--dir", folder, "--save", ""]
        self.flags += ["--requirepass", password, "--masterauth", password]
        if clustered:
            self.flags += ["--cluster-enabled", "yes", "--cluster-port", self.bus_port]
            self.flags += ["--repl-diskless-sync-delay", 0]
        self.start()

    def start(self, *flags, until="PONG"):
        program = next(filter(None, map(shutil.which, NAMES)))
        arguments = ["redis-server", *map(str, (*self.flags, *flags))]
        self.process = subprocess.Popen(arguments, executable=program, stdout=subprocess.DEVNULL)
        wait_until(lambda: self.call("ping").startswith(until))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def call(self, *words):
        environment = os.environ | ({"REDISCLI_AUTH": self.password} if self.password else {})
        command = ["redis-cli", "-h", "127.0.0.1", "-p", *map(str, (self.port, *words))]
        result = subprocess.run(command, env=environment, capture_output=True, check=False)
        return result.stdout.decode(errors="replace").strip()


class Cluster:
    def __init__(self, nodes):
        self.nodes = nodes
        self.addresses = ",".join(node.address for node in nodes)

    def join(self, masters):
        for i, node in enumerate(self.nodes):
            node.call("cluster", "set-config-epoch", i + 1)
        for i, node in enumerate(self.nodes[:masters]):
            node.call(
                "cluster", "addslotsrange", 16384 * i // masters, 16384 * (i + 1) // masters - 1
            )
        for node in self.nodes:
            for other in self.nodes:
                node.call("cluster", "meet", "127.0.0.1", other.port, other.bus_port)
        self.wait_until_ok()

    def wait_until_ok(self):
        wait_until(lambda: all("cluster_state:ok" in n.call("cluster", "info") for n in self.nodes))


@contextlib.contextmanager
def cluster(masters=3, spares=0, password=""):
    """With no masters, one server that is no cluster."""
    count = max(masters, 1) + spares
    ports = free_ports(2 * count)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        nodes = []
        for i in range(count):
            nodes.append(
                Node(Path(folder, str(i)), ports[2 * i : 2 * i + 2], password, masters > 0)
            )
            stack.callback(nodes[-1].kill)
        running = Cluster(nodes)
        if masters:
            running.join(masters)
        yield running


if __name__ == "__main__":
    with cluster() as started:
        code = subprocess.call(
            sys.argv[1:], env=os.environ | {"SPARCH_TEST_REDIS": started.addresses}
        )
    sys.exit(code)
