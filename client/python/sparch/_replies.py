"""The types that calls return, and the functions that read them from replies."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from sparch._catalog import UNKNOWN_KEY_RULES
from sparch._protos import enum_of, message
from sparch._wire import split

DTYPES = {
    "TYPE_FP32": "<f4",
    "TYPE_FP16": "<f2",
    "TYPE_BF16": "<u2",
    "TYPE_INT32": "<i4",
    "TYPE_INT64": "<i8",
}
# These are the numbers of PredictResponse.outputs and Tensor.data.
OUTPUTS_FIELD, DATA_FIELD = 3, 4
# A smaller output is copied, so that keeping it does not keep the whole reply.
MIN_VIEW_BYTES = 4096


class Outputs(dict[str, NDArray[Any]]):
    """Read-only arrays by output name, and the model version that made them."""

    version: int
    fingerprint: str
    # The number of the last update that the outputs include, or None if the model takes none.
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
    # If not empty, it may be sent under this name instead.
    alias: str = ""
    # If not 0, each bag is cut or filled to this many ids.
    length: int = 0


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
class CatalogMetadata:
    # The feature that holds each candidate's key.
    key: str
    # The sparse and dense features that a request may leave out if it sends the key.
    features: tuple[str, ...]
    # The rule for a key that the catalog lacks: "reject" or "empty".
    unknown: str


@dataclass(frozen=True)
class Metadata:
    model: str
    version: int
    # This changes with the model's config, and so with every tensor that has a checksum.
    fingerprint: str
    features: dict[str, Feature]
    outputs: dict[str, Output]
    dense_features: dict[str, DenseFeature]
    catalog: CatalogMetadata | None = None


@functools.lru_cache(maxsize=4096)
def read_description(fields: bytes) -> tuple[str, np.dtype[Any], tuple[int, ...], int | None]:
    """Returns the name, type, shape and offset in shared memory of a tensor that lacks its data."""
    tensor = message("Tensor").FromString(fields)
    offset = tensor.shared_memory_offset if tensor.HasField("shared_memory_offset") else None
    return tensor.name, np.dtype(DTYPES[enum_of(tensor, "type")]), tuple(tensor.shape), offset


def read_only_copy(array: NDArray[Any]) -> NDArray[Any]:
    return np.ndarray(array.shape, array.dtype, array.tobytes())


def read_outputs(wire: bytes, region: NDArray[np.uint8] | None = None) -> Outputs:
    """The large arrays are views of `wire`, or of the shared memory `region`."""
    fields, tensors = split(wire, 0, len(wire), OUTPUTS_FIELD)
    reply = message("PredictResponse").FromString(fields)
    outputs = Outputs()
    outputs.version, outputs.fingerprint = reply.version, reply.fingerprint
    outputs.sequence = reply.sequence if reply.HasField("sequence") else None
    for start, end in tensors:
        fields, data = split(wire, start, end, DATA_FIELD)
        name, dtype, shape, offset = read_description(fields)
        if offset is None or region is None:
            first, last = data[-1] if data else (0, 0)
            if last - first != math.prod(shape) * dtype.itemsize:
                raise DecodeError(f"the data of output {name!r} does not fit its type and shape")
            array: NDArray[Any] = np.ndarray(shape, dtype, wire, first)
        else:
            array = np.ndarray(shape, dtype, region, offset)
        if dtype.kind == "u":  # NumPy has no bf16, but float32 holds it exactly.
            array = (array.astype(np.uint32) << 16).view(np.float32)
        elif array.nbytes < MIN_VIEW_BYTES or not array.flags.aligned:
            array = read_only_copy(array)
        outputs[name] = array
    return outputs


def read_step(wire: bytes) -> Step:
    reply = message("LearnResponse").FromString(wire)
    return Step(reply.version, reply.sequence, reply.rows)


def read_metadata(wire: bytes) -> Metadata:
    reply = message("ModelMetadata").FromString(wire)
    features = {
        f.name: Feature(f.request_only, f.weighted, f.alias, f.length) for f in reply.features
    }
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
    catalog = None
    if reply.HasField("catalog"):
        rules = {rule: name for name, rule in UNKNOWN_KEY_RULES.items()}
        unknown = rules[enum_of(reply.catalog, "unknown_key")]
        catalog = CatalogMetadata(reply.catalog.key, tuple(reply.catalog.features), unknown)
    return Metadata(
        reply.model, reply.version, reply.fingerprint, features, outputs, dense, catalog
    )


def read_models(wire: bytes) -> dict[str, list[int]]:
    reply = message("ListModelsResponse").FromString(wire)
    return {model.name: list(model.versions) for model in reply.models}
