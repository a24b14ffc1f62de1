"""Notices a server that has frozen, as the C++ client does.

A server that has been silent for a second while a call waits is pinged. If it does not answer in
two more, its calls fail as UNAVAILABLE, and it gets no others until it reconnects.
"""

import abc
import asyncio
import contextlib
import threading
from typing import Any

import grpc

PING_INTERVAL = 1.0
KEEPALIVE_OPTIONS = [
    ("grpc.keepalive_time_ms", int(1000 * PING_INTERVAL)),
    # Which of these two applies depends on gRPC's release.
    ("grpc.keepalive_timeout_ms", 2000),
    ("grpc.http2.ping_timeout_ms", 2000),
    # Servers of release 0.1, and many proxies, close a connection after a few pings in a row.
    ("grpc.http2.max_pings_without_data", 2),
]


class Heartbeat(abc.ABC):
    """gRPC stops after two pings in a row. During a long call, a small one lets it go on.

    Enter a channel's heartbeat for each call on that channel. Threads may share it.
    """

    def __init__(self, channel: Any) -> None:
        self.rpc = channel.unary_unary("/sparch.v1.Inference/ListModels")
        self.lock = threading.Lock()
        self.waiting = 0
        self.scheduled = False
        self.recent_call = False  # Whether a call has started since the last tick.
        self.last_beat: Any = None  # gRPC cancels a call that nothing refers to.

    @abc.abstractmethod
    def schedule_tick(self) -> None: ...

    @abc.abstractmethod
    def send(self) -> Any:
        """Starts the small call, and does not wait for it."""

    def __enter__(self) -> None:
        with self.lock:
            self.recent_call = self.scheduled
            if not self.scheduled:
                self.schedule_tick()
            self.scheduled = True
            self.waiting += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.waiting -= 1

    def tick(self) -> None:
        with self.lock:
            self.scheduled = self.waiting > 0
            if not self.scheduled:
                return
            self.schedule_tick()
            if not self.recent_call:
                # These two errors mean that the channel has just been closed.
                with contextlib.suppress(ValueError, grpc.aio.UsageError):
                    self.last_beat = self.send()
            self.recent_call = False


class ThreadHeartbeat(Heartbeat):
    def schedule_tick(self) -> None:
        timer = threading.Timer(PING_INTERVAL, self.tick)
        timer.daemon = True
        timer.start()

    def send(self) -> Any:
        return self.rpc.future(b"", timeout=PING_INTERVAL)


class AsyncHeartbeat(Heartbeat):
    def schedule_tick(self) -> None:
        asyncio.get_running_loop().call_later(PING_INTERVAL, self.tick)

    def send(self) -> Any:
        return self.rpc(b"", timeout=PING_INTERVAL)
