"""Export a TorchRec model to a sparch model folder, and call sparch servers.

Only `export`, `export_checkpoint` and `sparch.torch` need PyTorch.
"""

from typing import TYPE_CHECKING, Any

from sparch._client import AsyncClient, Client
from sparch._features import Dense, Jagged
from sparch._replies import DenseFeature, Feature, Metadata, Output, Outputs, Step
from sparch._tls import Tls
from sparch.errors import (
    DeadlineExceeded,
    Error,
    ExportError,
    InvalidRequest,
    NotFound,
    ResourceExhausted,
    Unavailable,
    VersionMismatch,
)

if TYPE_CHECKING:
    from sparch._export.api import export as export
    from sparch._export.api import export_checkpoint as export_checkpoint

__all__ = [
    "AsyncClient",
    "Client",
    "DeadlineExceeded",
    "Dense",
    "DenseFeature",
    "Error",
    "ExportError",
    "Feature",
    "InvalidRequest",
    "Jagged",
    "Metadata",
    "NotFound",
    "Output",
    "Outputs",
    "ResourceExhausted",
    "Step",
    "Tls",
    "Unavailable",
    "VersionMismatch",
]


def __getattr__(name: str) -> Any:
    if name in ("export", "export_checkpoint"):
        from sparch._export import api

        return getattr(api, name)
    raise AttributeError(f"module 'sparch' has no attribute {name!r}")
