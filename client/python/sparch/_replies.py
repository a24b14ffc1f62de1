"""The types that calls return, and the functions that read them from replies."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparch._protos import enum_of

DTYPES = {"TYPE_FP32": "<f4", "TYPE_FP16": "<f2", "TYPE_INT32": "<i4", "TYPE_INT64": "<i8"}


class Outputs(dict[str, NDArray[Any]]):
    """Read-only arrays by output name, and the model version that made them."""

    version: int
    fingerprint: str
    # The number of the last update that the outputs include, or None if no table is mutable.
    sequence: int | None


@dataclass(frozen=True)
class Step:
    """A gradient step that has been published."""

    version: int
    # The number of its update. If no row changed, this is the number of the last update.
    sequence: int
    # The number of rows that it changed.
    rows: int


@dataclass(frozen=True)
class Feature:
    request_only: bool
    weighted: bool


@dataclass(frozen=True)
class DenseFeature:
    request_only: bool
    # The values that an empty cell stands for, one for each column.
    default: tuple[float, ...]


@dataclass(frozen=True)
class Output:
    is_default: bool
    # If true, it has a row (or for a sequence a length) per request instead of per candidate.
    request_only: bool
    sequence: bool
    # If not 0, the sequence has the shape [bags, padded_length, columns].
    padded_length: int
    columns: int
    # Its keys in order, each with the columns that it fills.
    keys: tuple[tuple[str, slice], ...]
    from_head: bool
    # The sparse and dense features that it needs.
    features: tuple[str, ...]


@dataclass(frozen=True)
class Metadata:
    model: str
    version: int
    # This changes with the model's config, and so with every tensor that has a checksum.
    fingerprint: str
    features: dict[str, Feature]
    outputs: dict[str, Output]
    dense_features: dict[str, DenseFeature]


def read_tensor(tensor: Any) -> NDArray[Any]:
    kind = enum_of(tensor, "type")
    if kind == "TYPE_BF16":  # NumPy has no such type; float32 holds it exactly
        flat = (np.frombuffer(tensor.data, "<u2").astype(np.uint32) << 16).view(np.float32)
    else:
        flat = np.frombuffer(tensor.data, DTYPES[kind])
    return flat.reshape(tuple(tensor.shape))


def read_outputs(reply: Any) -> Outputs:
    outputs = Outputs((tensor.name, read_tensor(tensor)) for tensor in reply.outputs)
    outputs.version, outputs.fingerprint = reply.version, reply.fingerprint
    outputs.sequence = reply.sequence if reply.HasField("sequence") else None
    return outputs


def read_step(reply: Any) -> Step:
    return Step(reply.version, reply.sequence, reply.rows)


def read_metadata(reply: Any) -> Metadata:
    features = {f.name: Feature(f.request_only, f.weighted) for f in reply.features}
    outputs = {
        o.name: Output(
            o.is_default,
            o.request_only,
            o.sequence,
            o.padded_length,
            o.columns,
            tuple((key.key, slice(key.begin, key.end)) for key in o.keys),
            o.from_head,
            tuple(o.features),
        )
        for o in reply.outputs
    }
    dense = {
        f.name: DenseFeature(f.request_only, tuple(f.default_value)) for f in reply.dense_features
    }
    return Metadata(reply.model, reply.version, reply.fingerprint, features, outputs, dense)


def read_models(reply: Any) -> dict[str, list[int]]:
    return {model.name: list(model.versions) for model in reply.models}
