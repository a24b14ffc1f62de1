"""Export a TorchRec model to a sparch model folder, and call sparch servers.

Only exporting, making updates and `sparch.torch` need PyTorch.
"""

import importlib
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
    from sparch._export.update_api import update_from_checkpoints as update_from_checkpoints
    from sparch._export.update_api import update_from_module as update_from_module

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
    """Imports the functions that need PyTorch on first use."""
    if name in ("export", "export_checkpoint"):
        return getattr(importlib.import_module("sparch._export.api"), name)
    if name in ("update_from_checkpoints", "update_from_module"):
        return getattr(importlib.import_module("sparch._export.update_api"), name)
    raise AttributeError(f"module 'sparch' has no attribute {name!r}")
