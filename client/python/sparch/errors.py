"""The package's exceptions."""


class Error(Exception):
    """The base class of sparch's exceptions, and the class of failures that have no other.

    `feature` is the feature at fault, and `bag` the position of its candidate or request, if they
    are known. `retryable` says whether the same call may succeed later or on another server.
    """

    def __init__(
        self,
        *args: object,
        feature: str | None = None,
        bag: int | None = None,
        retryable: bool = False,
    ) -> None:
        super().__init__(*args)
        self.feature, self.bag, self.retryable = feature, bag, retryable


class InvalidRequest(Error, ValueError):
    """The request is malformed or exceeds a limit. Sending it again will not help."""


class NotFound(Error, LookupError):
    """No server has that model or version."""


class Unavailable(Error, ConnectionError):
    """No server could be reached, even after retries."""


class ResourceExhausted(Error):
    """The servers stayed overloaded, or the message is too large."""


class DeadlineExceeded(Error, TimeoutError):
    """The call's time ran out."""


class VersionMismatch(Error):
    """The server's embeddings are not those that were pinned."""


class ExportError(Error, ValueError):
    """The model cannot be reproduced exactly, or the arguments do not fit it."""
