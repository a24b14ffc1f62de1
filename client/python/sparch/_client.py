"""The blocking client and the asyncio client. Both take their calls from _calls.py."""

import asyncio
import functools
import inspect
import itertools
import math
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, get_args

import grpc

from sparch import _calls
from sparch._calls import Call, names
from sparch._keepalive import KEEPALIVE_OPTIONS, AsyncHeartbeat, Heartbeat, ThreadHeartbeat
from sparch._protos import reply_of
from sparch._retries import Attempts
from sparch._tls import Tls

P = ParamSpec("P")
T = TypeVar("T")


def channel_options(target: str) -> list[tuple[str, Any]]:
    return [
        ("grpc.max_receive_message_length", -1),
        ("grpc.enable_http_proxy", int(not target.startswith(("127.", "localhost:", "[::1]:")))),
        ("grpc.lb_policy_name", "round_robin"),
        # With a shared pool, a new client would inherit the reconnect backoff of an older one.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # Despite its name, this is the timeout for making a connection.
        ("grpc.min_reconnect_backoff_ms", 2000),
        *KEEPALIVE_OPTIONS,
    ]


class BaseClient:
    _grpc: Any
    _heartbeat: type[Heartbeat]

    def __init__(
        self,
        targets: str | Sequence[str] = "127.0.0.1:8001",
        *,
        timeout: float = 30,
        retries: int = 5,
        backoff: float = 0.1,
        tls: Tls | None = None,
        priority: str = "online",
        admin_token: str | None = None,
    ) -> None:
        """Calls go to `targets` in turn. Each target is HOST:PORT or unix:PATH.

        A call that finds a server down, frozen or overloaded tries the next one. When all have
        failed, it waits `backoff` seconds and tries them again, up to `retries` times, doubling the
        wait. `timeout` is the seconds for a call with its retries, and may be `math.inf`. With
        `priority="batch"`, servers run a call only when no online call is waiting. `admin_token`
        is sent only with `learn`.
        """
        if priority not in ("online", "batch"):
            raise ValueError(f'priority must be "online" or "batch", not {priority!r}')
        if tls:
            tls.credentials()  # This makes a wrong path fail here, not in the first call.
        self._tls, self._priority = tls, priority.upper()
        token = (admin_token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise ValueError("admin_token must be printable ASCII")
        self._admin_metadata = (("authorization", f"Bearer {token}"),) if token else None
        listed = targets.split(",") if isinstance(targets, str) else targets
        self._targets = [target.strip() for target in listed]
        if not self._targets or not all(self._targets) or retries < 0:
            raise ValueError("a client needs at least one target, and retries must not be negative")
        self._timeout, self._retries, self._backoff = timeout, retries, backoff
        self._turns = itertools.count()
        self._channels: dict[str, tuple[Any, Heartbeat]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the channels, so that a copy makes its own connections."""
        return vars(self) | {"_channels": {}, "_turns": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _turns=itertools.count())

    def _attempts(self, call: Call[T]) -> Attempts:
        idempotent = call.rpc != "Admin.Learn"
        if not idempotent and len(self._targets) > 1:
            raise ValueError(f"learn needs a client of the learner alone, not of {self._targets}")
        first = next(self._turns) % len(self._targets)
        order = self._targets[first:] + self._targets[:first]
        timeout = self._timeout if call.timeout is None else call.timeout
        return Attempts(order, timeout, self._retries, self._backoff, idempotent)

    def _connect(self, target: str) -> Any:
        options = channel_options(target)
        if self._tls is None:
            return self._grpc.insecure_channel(target, options)
        if self._tls.server_name:
            options.append(("grpc.ssl_target_name_override", self._tls.server_name))
        return self._grpc.secure_channel(target, self._tls.credentials(), options)

    def _channel(self, target: str) -> tuple[Any, Heartbeat]:
        # A channel opens on first use, so that an asyncio one belongs to the running loop.
        if target not in self._channels:
            channel = self._connect(target)
            self._channels.setdefault(target, (channel, self._heartbeat(channel)))
        return self._channels[target]

    def _start(self, channel: Any, call: Call[T], attempts: Attempts) -> Any:
        service, method = call.rpc.split(".")
        rpc = channel.unary_unary(
            f"/sparch.v1.{service}/{method}", response_deserializer=reply_of(call.rpc).FromString
        )
        if method == "Predict":
            call.request.priority = self._priority
        metadata = self._admin_metadata if service == "Admin" else None
        payload = call.request.SerializeToString()
        left = attempts.time_left()
        return rpc(payload, timeout=None if math.isinf(left) else left, metadata=metadata)


def describe(method: Any, owner: str, prepare: Callable[..., Any]) -> None:
    """Gives `method` the name, docstring and signature that `help` and `pickle` should see."""
    functools.update_wrapper(method, prepare, ("__name__", "__doc__"))
    method.__qualname__ = f"{owner}.{prepare.__name__}"
    signature = inspect.signature(prepare)
    (result,) = get_args(signature.return_annotation)
    self = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = [self, *signature.parameters.values()]
    method.__signature__ = inspect.Signature(parameters, return_annotation=result)
    method.__annotations__ = prepare.__annotations__ | {"return": result}


def blocking(prepare: Callable[P, Call[T]]) -> Callable[Concatenate[BaseClient, P], T]:
    """Returns a method with the arguments of `prepare` that sends its call, with retries."""

    def method(self: BaseClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        attempts = self._attempts(call := prepare(*args, **kwargs))
        while True:
            channel, heartbeat = self._channel(attempts.target)
            try:
                with heartbeat:
                    return call.read(self._start(channel, call, attempts))
            except grpc.RpcError as failure:
                time.sleep(attempts.failed(failure))

    describe(method, "Client", prepare)
    return method


def awaitable(
    prepare: Callable[P, Call[T]],
) -> Callable[Concatenate[BaseClient, P], Coroutine[Any, Any, T]]:
    """Does for asyncio what `blocking` does."""

    async def method(self: BaseClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        attempts = self._attempts(call := prepare(*args, **kwargs))
        while True:
            channel, heartbeat = self._channel(attempts.target)
            try:
                with heartbeat:
                    return call.read(await self._start(channel, call, attempts))
            except grpc.RpcError as failure:
                await asyncio.sleep(attempts.failed(failure))

    describe(method, "AsyncClient", prepare)
    return method


class Client(BaseClient):
    """Calls sparch servers. Threads may share one. Failures are subclasses of `sparch.Error`."""

    _grpc = grpc
    _heartbeat = ThreadHeartbeat
    predict = blocking(_calls.predict)
    learn = blocking(_calls.learn)
    metadata = blocking(_calls.metadata)
    models = blocking(_calls.models)

    def score(
        self,
        model: str,
        table: Any,
        *,
        outputs: Sequence[str] = (),
        keep: Sequence[str] = (),
        version: int | None = None,
        rows_per_call: int = 1024,
    ) -> Any:
        """Takes an Arrow table with a row per candidate, and returns one with a row for each.

        Columns are features by name, of numbers or lists; weights are in "<feature>.weights". A
        null is an empty bag, or a dense feature's default. Neighbouring rows with equal
        request-only features are one request. The result has the columns in `keep`, then one for
        each output, all from one version.
        """
        from sparch._arrow import TableJob

        job = TableJob(self.metadata(model, version), table, names(outputs), names(keep))
        for call in job.calls(rows_per_call):
            job.add(call["counts"], self.predict(**call))
        return job.result()

    def close(self) -> None:
        while self._channels:
            channel, _ = self._channels.popitem()[1]
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(BaseClient):
    """The asyncio form of `Client`. Use each one from a single event loop."""

    _grpc = grpc.aio
    _heartbeat = AsyncHeartbeat
    predict = awaitable(_calls.predict)
    learn = awaitable(_calls.learn)
    metadata = awaitable(_calls.metadata)
    models = awaitable(_calls.models)

    async def score(
        self,
        model: str,
        table: Any,
        *,
        outputs: Sequence[str] = (),
        keep: Sequence[str] = (),
        version: int | None = None,
        rows_per_call: int = 1024,
    ) -> Any:
        """Scores an Arrow table, as `Client.score` does."""
        from sparch._arrow import TableJob

        job = TableJob(await self.metadata(model, version), table, names(outputs), names(keep))
        for call in job.calls(rows_per_call):
            job.add(call["counts"], await self.predict(**call))
        return job.result()

    async def close(self) -> None:
        while self._channels:
            channel, _ = self._channels.popitem()[1]
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
