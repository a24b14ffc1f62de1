"""The blocking client and the asyncio client. BaseClient defines their calls once for both."""

import asyncio
import functools
import itertools
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import grpc

from sparch import _replies
from sparch._protos import message
from sparch._replies import Metadata, Outputs, Step
from sparch._requests import learn_request, names, predict_request
from sparch._retries import Attempts
from sparch._tls import Tls

P = ParamSpec("P")
T = TypeVar("T")
# The service and the reply type of each RPC.
METHODS = {
    "Predict": ("Inference", "PredictResponse"),
    "GetModelMetadata": ("Inference", "ModelMetadata"),
    "ListModels": ("Inference", "ListModelsResponse"),
    "Learn": ("Admin", "LearnResponse"),
}


@dataclass
class Call(Generic[T]):
    """An RPC that is ready to be sent. `read` turns its reply into the caller's result."""

    method: str
    request: Any
    read: Callable[[Any], T]
    timeout: float | None = None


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
    ]


class BaseClient:
    _grpc: Any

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

        A call that finds a server down or overloaded tries the next one. When all have failed, it
        waits `backoff` seconds and tries them again, up to `retries` times, doubling the wait.
        `timeout` is the seconds for a call with its retries. With `priority="batch"`, servers run
        a call only when no online call is waiting. `admin_token` is sent only with `learn`.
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
        self._channels: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the channels, so that a copy makes its own connections."""
        return vars(self) | {"_channels": {}, "_turns": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _turns=itertools.count())

    def _predict(
        self,
        model: str,
        request: Any = None,
        candidates: Any = None,
        *,
        counts: Any = None,
        outputs: Sequence[str] = (),
        groups: Mapping[str, Sequence[str]] | None = None,
        dtype: str = "fp32",
        top_k: int | None = None,
        top_k_output: str | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> Call[Outputs]:
        """Runs one ranking request, or several if `counts` lists their numbers of candidates.

        `candidates` is a KeyedJaggedTensor or a list of them, a list with a dict per candidate, or
        a dict by feature of: a list or array with an id or a bag per candidate,
        {"ids": ..., "weights": ...} with two of those, or a `Jagged`. `request` is the same with a
        bag per request, except that without `counts` a feature is simply its one bag.

        `outputs` names groups or keys, and `groups` makes new groups of keys; by default the
        model chooses. bf16 outputs arrive as float32. A dense feature is a `Dense`.

        `top_k` keeps only each request's best candidates by `top_k_output`, or the first output,
        and adds the outputs "top_k.indices" and "top_k.lengths".
        """
        wire = predict_request(
            model, request, candidates, counts, outputs, groups, dtype, version, top_k, top_k_output
        )
        wire.priority = self._priority
        return Call("Predict", wire, _replies.read_outputs, timeout)

    def _learn(
        self,
        model: str,
        request: Any = None,
        candidates: Any = None,
        *,
        gradients: Mapping[str, Any],
        learning_rate: float,
        epsilon: float | None = None,
        counts: Any = None,
        groups: Mapping[str, Sequence[str]] | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> Call[Step]:
        """Takes one gradient step on the learner, and returns once it is published as an update.

        The features are as for `predict`. `gradients` has an array or a tensor for each output that
        takes part, shaped as `predict` returns it: any of the model's groups and keys, and all of
        `groups`. `epsilon` applies to both kinds of Adagrad, and is 1e-8 by default.

        A step that is sent twice is taken twice, so the client must have a single target, and never
        retries. After `Unavailable` or `DeadlineExceeded` the step may have been taken.
        """
        wire = learn_request(
            model, request, candidates, counts, groups, version, gradients, learning_rate, epsilon
        )
        return Call("Learn", wire, _replies.read_step, timeout)

    def _metadata(self, model: str, version: int | None = None) -> Call[Metadata]:
        wire = message("GetModelMetadataRequest")(model=model, version=version or 0)
        return Call("GetModelMetadata", wire, _replies.read_metadata)

    def _models(self) -> Call[dict[str, list[int]]]:
        """Returns the versions that are served, by model name."""
        return Call("ListModels", message("ListModelsRequest")(), _replies.read_models)

    def _attempts(self, call: Call[T]) -> Attempts:
        idempotent = call.method != "Learn"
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

    def _start(self, call: Call[T], attempts: Attempts) -> Any:
        target = attempts.target
        # A channel opens on first use, so that an asyncio one belongs to the running loop.
        if target not in self._channels:
            self._channels.setdefault(target, self._connect(target))
        service, reply = METHODS[call.method]
        rpc = self._channels[target].unary_unary(
            f"/sparch.v1.{service}/{call.method}", response_deserializer=message(reply).FromString
        )
        metadata = self._admin_metadata if service == "Admin" else None
        payload = call.request.SerializeToString()
        return rpc(payload, timeout=attempts.time_left(), metadata=metadata)


def blocking(
    prepare: Callable[Concatenate[BaseClient, P], Call[T]],
) -> Callable[Concatenate[BaseClient, P], T]:
    """Returns a method with the arguments of `prepare` that sends its call, with retries."""

    @functools.wraps(prepare)
    def method(self: BaseClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        attempts = self._attempts(call := prepare(self, *args, **kwargs))
        while True:
            try:
                return call.read(self._start(call, attempts))
            except grpc.RpcError as failure:
                time.sleep(attempts.failed(failure))

    return method


def awaitable(
    prepare: Callable[Concatenate[BaseClient, P], Call[T]],
) -> Callable[Concatenate[BaseClient, P], Coroutine[Any, Any, T]]:
    """Does for asyncio what `blocking` does."""

    @functools.wraps(prepare)
    async def method(self: BaseClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        attempts = self._attempts(call := prepare(self, *args, **kwargs))
        while True:
            try:
                return call.read(await self._start(call, attempts))
            except grpc.RpcError as failure:
                await asyncio.sleep(attempts.failed(failure))

    return method


class Client(BaseClient):
    """Calls sparch servers. Threads may share one. Failures are subclasses of `sparch.Error`."""

    _grpc = grpc
    predict = blocking(BaseClient._predict)
    learn = blocking(BaseClient._learn)
    metadata = blocking(BaseClient._metadata)
    models = blocking(BaseClient._models)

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
            self._channels.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(BaseClient):
    """The asyncio form of `Client`. Use each one from a single event loop."""

    _grpc = grpc.aio
    predict = awaitable(BaseClient._predict)
    learn = awaitable(BaseClient._learn)
    metadata = awaitable(BaseClient._metadata)
    models = awaitable(BaseClient._models)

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
            await self._channels.popitem()[1].close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
