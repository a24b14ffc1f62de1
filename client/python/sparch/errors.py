"""The package's exceptions."""


class Error(Exception):
    """The base of all of them, and any failure of a call that has no class of its own."""


class InvalidRequest(Error, ValueError):
    """The request is malformed or past a limit. Sending it again will not help."""


class NotFound(Error, LookupError):
    """No server has that model or version."""


class Unavailable(Error, ConnectionError):
    """No server could be reached, retries included."""


class ResourceExhausted(Error):
    """The servers stayed overloaded, or the message is too large."""


class DeadlineExceeded(Error, TimeoutError):
    """The call's time ran out."""


class VersionMismatch(Error):
    """The server's embeddings are not those that were pinned."""


class ExportError(Error, ValueError):
    """The model cannot be reproduced exactly, or the arguments do not fit it."""
