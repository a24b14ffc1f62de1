"""The memory that a client shares with one server. The C++ client does the same."""

import contextlib
import mmap
import os
import socket
import time
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparch._protos import message
from sparch.errors import Error

MIN_REGION_BYTES = 1 << 20
# A burst of calls must not keep the server's regions from other clients.
MAX_IDLE_REGIONS = 32
# A registration may take this many seconds, and after one fails there is none for as long.
REGISTRATION_TIME = 1.0
# Callers may keep their outputs. Once those hold this many regions, further outputs are copied.
MAX_HELD_REGIONS = 8


class Region:
    """The server keeps it until it is unregistered or freed."""

    def __init__(self, offer: Any, size: int, timeout: float) -> None:
        """Registers it at the RegionSocket `offer`. An OSError means that something is short."""
        import fcntl  # Windows lacks it.

        self.connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # Views of the memory stay valid after this.
        self.unregister = weakref.finalize(self, self.connection.close)
        self.connection.settimeout(timeout)
        try:
            self.connection.connect(f"\0{offer.name}")
        except ConnectionRefusedError:
            why = "shared memory needs a server on this host, and in this network namespace"
            raise Error(why) from None
        with open(os.memfd_create("sparch", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "r+b") as file:
            file.truncate(size)
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            socket.send_fds(self.connection, [offer.secret], [file.fileno()])
            answer = message("RegisteredRegion").FromString(self.connection.recv(1024))
            if not answer.region:
                raise OSError(answer.error)
            # The pages then count against this process, and neither side can find them missing.
            os.posix_fallocate(file.fileno(), 0, size)
            self.memory = mmap.mmap(file.fileno(), size)
        self.connection.setblocking(False)
        self.number, self.process = answer.region, os.getpid()
        # The size of the last reply's message. If the outputs did not fit, the region is replaced.
        self.reply_bytes = 0

    def is_registered(self) -> bool:
        """A server that has gone has closed the connection. A forked child needs its own."""
        try:
            self.connection.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError) and self.process == os.getpid()
        return False

    def put(self, request: bytes) -> bytes:
        """Returns the small request that points to `request`."""
        self.memory[: len(request)] = request
        place = {"region": self.number, "size": len(request)}
        return bytes(message("PredictRequest")(shared_memory=place).SerializeToString())


class RegionPool:
    """Each call in flight has a region to itself, and so have outputs that are in use.

    Threads may share it. It has no lock, because the garbage collector returns regions.
    """

    def __init__(self) -> None:
        self.idle: list[Region] = []
        self.held: dict[int, tuple[Region, weakref.ref[Any]]] = {}
        self.next_registration = 0.0

    def take(self, request_bytes: int) -> tuple[Region | None, int]:
        """Returns an idle region, or else the size of one to register, or 0 to do without."""
        size = max(request_bytes, MIN_REGION_BYTES)
        with contextlib.suppress(IndexError):
            region = self.idle.pop()
            # In a region each output is aligned, which takes a little more room than in a message.
            size = max(size, region.reply_bytes + region.reply_bytes // 8)
            if len(region.memory) >= size and region.is_registered():
                return region, 0
            region.unregister()
        return None, 1 << (size - 1).bit_length() if self.may_register() else 0

    def may_register(self) -> bool:
        return time.monotonic() >= self.next_registration

    def register(self, offer: bytes, size: int, time_left: float) -> Region | None:
        if not self.may_register():
            return None
        timeout = min(time_left, REGISTRATION_TIME)
        try:
            return Region(message("RegionSocket").FromString(offer), size, timeout)
        except OSError:
            self.next_registration = time.monotonic() + REGISTRATION_TIME
            return None

    def give_back(self, region: Region) -> None:
        """Call this only if the server has answered. Otherwise it may still write to the region."""
        if len(self.idle) < MAX_IDLE_REGIONS:
            self.idle.append(region)
        else:
            region.unregister()

    def lend(self, region: Region) -> NDArray[np.uint8]:
        """Returns the region's bytes. It comes back once they and all their views are gone."""
        view = np.frombuffer(memoryview(region.memory).toreadonly(), np.uint8)
        number = region.number
        self.held[number] = region, weakref.ref(view, lambda _: self.take_back(number))
        return view

    def take_back(self, number: int) -> None:
        if held := self.held.pop(number, None):
            self.give_back(held[0])

    def is_crowded(self) -> bool:
        return len(self.held) > MAX_HELD_REGIONS

    def close(self) -> None:
        """Outputs that are in use stay valid."""
        while self.held:
            self.held.popitem()[1][0].unregister()
        while self.idle:
            self.idle.pop().unregister()
