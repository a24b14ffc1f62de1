"""Decides which server a call tries next, and when it gives up. The C++ client does the same."""

import contextlib
import functools
import random
import re
import time
from collections.abc import Sequence

import grpc
from google.protobuf.message import DecodeError

from sparch import errors
from sparch._protos import message

MAX_BACKOFF = 2.0
CLASSES: dict[grpc.StatusCode, type[errors.Error]] = {
    grpc.StatusCode.INVALID_ARGUMENT: errors.InvalidRequest,
    grpc.StatusCode.NOT_FOUND: errors.NotFound,
    grpc.StatusCode.UNAVAILABLE: errors.Unavailable,
    # A server that stops cancels the calls that it has not started.
    grpc.StatusCode.CANCELLED: errors.Unavailable,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.ResourceExhausted,
    grpc.StatusCode.DEADLINE_EXCEEDED: errors.DeadlineExceeded,
}


def trailer_of(failure: grpc.RpcError) -> bytes:
    return bytes(dict(iter(failure.trailing_metadata() or ())).get("grpc-status-details-bin", b""))


def to_error(target: str, failure: grpc.RpcError) -> errors.Error:
    code, text = failure.code(), failure.details() or ""
    kind = CLASSES.get(code, errors.Error)
    if kind not in (errors.InvalidRequest, errors.NotFound):
        text = f"server {target}: {code.name}: {text}"
    with contextlib.suppress(DecodeError):
        for detail in message("RpcStatus").FromString(trailer_of(failure)).details:
            if detail.type_url.endswith("/sparch.v1.ErrorDetails"):
                sent = message("ErrorDetails").FromString(detail.value)
                bag = sent.bag if sent.HasField("bag") else None
                return kind(text, feature=sent.feature or None, bag=bag, retryable=sent.retryable)
    # gRPC's own errors and those of older servers have no details. gRPC refuses a message that is
    # too large with the code of an overload, and only its text tells the two apart.
    overloaded = kind is errors.ResourceExhausted and "larger than max" not in text
    return kind(text, retryable=overloaded or kind is errors.Unavailable)


@functools.lru_cache
def may_be_several(target: str) -> bool:
    """Returns whether `target` is a name, which may stand for several servers."""
    return not re.match(r"unix:|localhost:|\[|[\d.:]*$", target)


class Attempts:
    """Tracks the attempts of one call. A round tries each target once."""

    def __init__(
        self, targets: Sequence[str], timeout: float, retries: int, backoff: float, idempotent: bool
    ) -> None:
        self.targets, self.retries, self.backoff = targets, retries, backoff
        self.deadline, self.idempotent = time.monotonic() + timeout, idempotent
        self.round: list[errors.Error] = []
        self.first_retryable: errors.Error | None = None
        # gRPC sends a second attempt to a name's next address, so that need not wait.
        self.spare = len(targets) == 1 and idempotent and retries > 0 and may_be_several(targets[0])

    @property
    def target(self) -> str:
        return self.targets[len(self.round) % len(self.targets)]

    def time_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def failed(self, failure: grpc.RpcError) -> float:
        """Returns the seconds to wait before the next attempt, or raises the call's error."""
        error = to_error(self.target, failure)
        error.retryable &= self.idempotent
        if isinstance(error, errors.DeadlineExceeded):
            raise self.with_first_failure(error) from None
        # During a rollout, another server may have the model or the version.
        if not error.retryable and not isinstance(error, errors.NotFound):
            raise error from None
        self.round.append(error)
        if error.retryable and self.first_retryable is None:
            self.first_retryable = error
        if len(self.round) < len(self.targets) + self.spare:
            return 0
        retryable = [each for each in self.round if each.retryable]
        wait = self.backoff * random.uniform(0.75, 1.25)
        if not retryable or self.retries == 0 or wait >= self.time_left():
            raise (self.with_first_failure(retryable[-1]) if retryable else error) from None
        self.retries -= 1
        self.backoff = min(2 * self.backoff, MAX_BACKOFF)
        self.round.clear()
        self.spare = False
        return wait

    def with_first_failure(self, last: errors.Error) -> errors.Error:
        """Adds why the call was first retried. Its last attempt may just have lacked time."""
        if self.first_retryable is not None and self.first_retryable.args != last.args:
            last.args = (f"{last}; an earlier attempt failed with: {self.first_retryable}",)
        return last
