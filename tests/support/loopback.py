"""Ports for the servers that tests start, and waiting for those. It needs no packages."""

import contextlib
import os
import signal
import socket
import time

# Linux gives out higher ports to whoever asks for any, so nothing takes one of these by chance.
PORTS = range(20000, 32768)
reservations = []


def free_ports(count):
    """Returns ports that no other test process is given for as long as this one lives."""
    ports = []
    for port in PORTS:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as reservation:
            reservation.bind(f"\0sparch-test-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
            reservations.append(reservation.dup())
            ports.append(port)
        if len(ports) == count:
            return ports
    raise OSError("no free ports")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def freeze(process):
    """Stops a child process. Its threads may run on after the signal, so this waits for them."""
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
