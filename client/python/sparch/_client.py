"""The blocking and the asyncio client."""

import asyncio
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

import grpc

from sparch._protos import message
from sparch._replies import (
    Metadata,
    Outputs,
    Step,
    read_metadata,
    read_models,
    read_outputs,
    read_step,
)
from sparch._requests import learn_request, names, predict_request
from sparch._retries import Attempts
from sparch._tls import Tls

# The service and the reply of each.
METHODS = {
    "Predict": ("Inference", "PredictResponse"),
    "GetModelMetadata": ("Inference", "ModelMetadata"),
    "ListModels": ("Inference", "ListModelsResponse"),
    "Learn": ("Admin", "LearnResponse"),
}


def channel_options(target: str) -> list[tuple[str, Any]]:
    return [
        ("grpc.max_receive_message_length", -1),
        ("grpc.enable_http_proxy", int(not target.startswith(("127.", "localhost:", "[::1]:")))),
        ("grpc.lb_policy_name", "round_robin"),
        # Or a new client would inherit the wait of another that has found this address down.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # Despite its name, how long a connection may take.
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
        """Calls take `targets`, each HOST:PORT or unix:PATH, in turn.

        One that finds a server down or overloaded moves on to the next. After trying all it waits
        `backoff` seconds, twice as long each time, and goes round again up to `retries` times.
        `timeout` is in seconds, for a call with its retries. With `priority="batch"`, servers run
        its calls only when no online one is waiting. `admin_token` is sent only with `learn`.
        """
        if priority not in ("online", "batch"):
            raise ValueError(f'priority is "online" or "batch", not {priority!r}')
        if tls:
            tls.credentials()  # so that a wrong path fails here
        self._tls, self._priority = tls, priority.upper()
        token = (admin_token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise ValueError("admin_token must be printable ASCII")
        self._admin_metadata = (("authorization", f"Bearer {token}"),) if token else None
        listed = targets.split(",") if isinstance(targets, str) else targets
        self._targets = [target.strip() for target in listed]
        if not self._targets or not all(self._targets) or retries < 0:
            raise ValueError("a client needs a target, and retries of 0 or more")
        self._timeout, self._retries, self._backoff = timeout, retries, backoff
        self._turns = itertools.count()
        self._channels: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy, or another process, makes connections of its own."""
        return vars(self) | {"_channels": {}, "_turns": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _turns=itertools.count())

    def _attempts(self, method: str, timeout: float | None) -> Attempts:
        once = method == "Learn"  # a step is not idempotent
        if once and len(self._targets) > 1:
            raise ValueError(f"learn needs a client of the learner alone, not of {self._targets}")
        first = next(self._turns) % len(self._targets)
        order = self._targets[first:] + self._targets[:first]
        timeout = self._timeout if timeout is None else timeout
        return Attempts(order, timeout, 0 if once else self._retries, self._backoff)

    def _connect(self, target: str) -> Any:
        options = channel_options(target)
        if self._tls is None:
            return self._grpc.insecure_channel(target, options)
        if self._tls.server_name:
            options.append(("grpc.ssl_target_name_override", self._tls.server_name))
        return self._grpc.secure_channel(target, self._tls.credentials(), options)

    def _start(self, target: str, method: str, request: bytes, timeout: float) -> Any:
        # On first use, so that an asyncio channel belongs to the loop that is running.
        if target not in self._channels:
            self._channels.setdefault(target, self._connect(target))
        service, reply = METHODS[method]
        call = self._channels[target].unary_unary(
            f"/sparch.v1.{service}/{method}", response_deserializer=message(reply).FromString
        )
        metadata = self._admin_metadata if service == "Admin" else None
        return call(request, timeout=timeout, metadata=metadata)


class Client(BaseClient):
    """Calls sparch servers. Threads may share one. Failures are subclasses of `sparch.Error`."""

    _grpc = grpc

    def predict(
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
    ) -> Outputs:
        """Pools one ranking request, or one for each of `counts`, their numbers of candidates.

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
        return read_outputs(self._call("Predict", wire, timeout))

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

    def learn(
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
    ) -> Step:
        """Has the learner take one gradient step, and returns once that is published as an update.

        The features are as for `predict`. `gradients` has an array or a tensor for each output that
        takes part, shaped as `predict` returns it: any of the model's groups and keys, and all of
        `groups`. `epsilon` is for the Adagrads; by default 1e-8.

        A step that is sent twice is taken twice, so the client must have a single target, and never
        retries. After `Unavailable` or `DeadlineExceeded` the step may have been taken.
        """
        wire = learn_request(
            model, request, candidates, counts, groups, version, gradients, learning_rate, epsilon
        )
        return read_step(self._call("Learn", wire, timeout))

    def metadata(self, model: str, version: int | None = None) -> Metadata:
        wire = message("GetModelMetadataRequest")(model=model, version=version or 0)
        return read_metadata(self._call("GetModelMetadata", wire))

    def models(self) -> dict[str, list[int]]:
        """Versions by name."""
        return read_models(self._call("ListModels", message("ListModelsRequest")()))

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, request: Any, timeout: float | None = None) -> Any:
        attempts, payload = self._attempts(method, timeout), request.SerializeToString()
        while True:
            attempt = attempts.next()
            if attempt.wait:
                time.sleep(attempt.wait)
            try:
                return self._start(attempt.target, method, payload, attempts.time_left())
            except grpc.RpcError as failure:
                attempts.failed(attempt, failure)


class AsyncClient(BaseClient):
    """`Client` for asyncio. Use one from a single event loop."""

    _grpc = grpc.aio

    async def predict(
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
    ) -> Outputs:
        """As `Client.predict`."""
        wire = predict_request(
            model, request, candidates, counts, outputs, groups, dtype, version, top_k, top_k_output
        )
        wire.priority = self._priority
        return read_outputs(await self._call("Predict", wire, timeout))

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
        """As `Client.score`."""
        from sparch._arrow import TableJob

        job = TableJob(await self.metadata(model, version), table, names(outputs), names(keep))
        for call in job.calls(rows_per_call):
            job.add(call["counts"], await self.predict(**call))
        return job.result()

    async def learn(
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
    ) -> Step:
        """As `Client.learn`."""
        wire = learn_request(
            model, request, candidates, counts, groups, version, gradients, learning_rate, epsilon
        )
        return read_step(await self._call("Learn", wire, timeout))

    async def metadata(self, model: str, version: int | None = None) -> Metadata:
        wire = message("GetModelMetadataRequest")(model=model, version=version or 0)
        return read_metadata(await self._call("GetModelMetadata", wire))

    async def models(self) -> dict[str, list[int]]:
        return read_models(await self._call("ListModels", message("ListModelsRequest")()))

    async def close(self) -> None:
        while self._channels:
            await self._channels.popitem()[1].close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, method: str, request: Any, timeout: float | None = None) -> Any:
        attempts, payload = self._attempts(method, timeout), request.SerializeToString()
        while True:
            attempt = attempts.next()
            if attempt.wait:
                await asyncio.sleep(attempt.wait)
            try:
                return await self._start(attempt.target, method, payload, attempts.time_left())
            except grpc.RpcError as failure:
                attempts.failed(attempt, failure)
