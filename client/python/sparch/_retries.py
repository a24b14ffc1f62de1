"""Which server a call tries next, and when it gives up. The C++ client does the same."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

import grpc

from sparch import errors

LONGEST_BACKOFF = 2.0
CLASSES: dict[grpc.StatusCode, type[errors.Error]] = {
    grpc.StatusCode.INVALID_ARGUMENT: errors.InvalidRequest,
    grpc.StatusCode.NOT_FOUND: errors.NotFound,
    grpc.StatusCode.UNAVAILABLE: errors.Unavailable,
    # A server that stops cancels the calls that it had not taken up.
    grpc.StatusCode.CANCELLED: errors.Unavailable,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.ResourceExhausted,
    grpc.StatusCode.DEADLINE_EXCEEDED: errors.DeadlineExceeded,
}


@dataclass(frozen=True)
class Attempt:
    target: str
    wait: float  # before it


class Attempts:
    """The attempts of one call."""

    def __init__(
        self, targets: Sequence[str], timeout: float, retries: int, backoff: float
    ) -> None:
        self.targets, self.retries, self.backoff = targets, retries, backoff
        self.deadline = time.monotonic() + timeout
        self.round: list[errors.Error] = []

    def time_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def next(self) -> Attempt:
        """Raises the call's error if there is to be none."""
        if len(self.round) < len(self.targets):
            return Attempt(self.targets[len(self.round)], 0)
        passing = [error for error in self.round if not isinstance(error, errors.NotFound)]
        wait = self.backoff * random.uniform(0.75, 1.25)
        if not passing or self.retries == 0 or wait >= self.time_left():
            raise (passing or self.round)[-1]
        self.retries -= 1
        self.backoff = min(2 * self.backoff, LONGEST_BACKOFF)
        self.round.clear()
        return Attempt(self.targets[0], wait)

    def failed(self, attempt: Attempt, failure: grpc.RpcError) -> None:
        """Raises unless another attempt might succeed."""
        code, details = failure.code(), failure.details() or ""
        kind = CLASSES.get(code, errors.Error)
        if kind not in (errors.InvalidRequest, errors.NotFound):
            details = f"server {attempt.target}: {code.name}: {details}"
        # gRPC's refusal of a large message has the code of an overload. A model that one server
        # lacks may be on another, during a rollout.
        overloaded = kind is errors.ResourceExhausted and "larger than max" not in details
        if not overloaded and kind not in (errors.Unavailable, errors.NotFound):
            raise kind(details) from None
        self.round.append(kind(details))
