"""Defines the clients' calls. Each function turns its arguments into an RPC, but sends nothing."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Generic, TypeVar

import numpy as np

from sparch import _replies
from sparch._catalog import ALL
from sparch._features import (
    Keyed,
    NamedDense,
    check_bags,
    find_omitted,
    integers,
    read_side,
    split_dense,
    to_numpy,
    uneven_rows,
)
from sparch._protos import message
from sparch._replies import Metadata, Outputs, Step
from sparch._wire import field_start
from sparch.errors import InvalidRequest

T = TypeVar("T")

PREDICT, LEARN = "Inference/Predict", "Admin/Learn"
# Protobuf merges messages that follow one another, so this can be appended to a request.
BATCH_PRIORITY = message("PredictRequest")(priority="BATCH").SerializeToString()
OUTPUT_TYPES = {"fp32": "TYPE_FP32", "fp16": "TYPE_FP16", "bf16": "TYPE_BF16"}
# These are the numbers of fields in PredictRequest, and then in KeyedJaggedTensor.
REQUEST_FEATURES, CANDIDATE_FEATURES = 4, 5
LENGTHS, VALUES, WEIGHTS = 2, 3, 4
EXCLUDE = "top_k.exclude"


@dataclass(slots=True)
class Call(Generic[T]):
    """An RPC that is ready to be sent. `read` turns its reply into the caller's result."""

    rpc: str  # "Service/Method"
    request: bytes
    read: Callable[[bytes], T]
    timeout: float | None = None
    # If set, this call is made first, and its `read` may refuse the other.
    check: "Call[None] | None" = None


@functools.lru_cache(maxsize=1024)
def describe_tensor(keys: tuple[str, ...], length_bytes: int, id_bytes: int) -> bytes:
    """Returns a serialized KeyedJaggedTensor that lacks its buffers."""
    types = {
        "lengths_type": f"TYPE_INT{length_bytes * 8}",
        "values_type": f"TYPE_INT{id_bytes * 8}",
    }
    return bytes(message("KeyedJaggedTensor")(keys=keys, **types).SerializeToString())


def encode_tensor(field: int, tensor: Keyed) -> list[Any]:
    """Returns the pieces of a field of the request. They refer to the tensor's arrays."""
    head = describe_tensor(tuple(tensor.keys), tensor.lengths.itemsize, tensor.values.itemsize)
    pieces: list[Any] = [b"", head]
    size = len(head)
    for number, array in (
        (LENGTHS, tensor.lengths),
        (VALUES, tensor.values),
        (WEIGHTS, tensor.weights),
    ):
        if array is not None:
            start = field_start(number, array.nbytes)
            pieces += start, np.ascontiguousarray(array)
            size += len(start) + array.nbytes
    pieces[0] = field_start(field, size)
    return pieces


@functools.lru_cache(maxsize=1024)
def encode_options(
    model: str,
    version: int | None,
    dtype: str,
    outputs: tuple[str, ...],
    top_k: int | None,
    top_k_output: str | None,
) -> bytes:
    """Returns the fields of a PredictRequest that seldom change from call to call."""
    if dtype not in OUTPUT_TYPES:
        raise InvalidRequest(f'dtype must be "fp32", "fp16" or "bf16", not {dtype!r}')
    if top_k is not None and not 0 < top_k < 2**31:
        raise InvalidRequest(f"top_k must be at least 1, not {top_k}")
    fields = message("PredictRequest")(
        model=model, version=version, outputs=outputs, output_type=OUTPUT_TYPES[dtype]
    )
    if top_k or top_k_output:
        fields.top_k.k, fields.top_k.output = top_k or 0, top_k_output or ""
    return bytes(fields.SerializeToString())


def read_counts(counts: Any) -> list[int]:
    try:
        sizes = integers(counts)
        if sizes.ndim != 1 or np.any((sizes < 0) | (sizes >= 2**31)):
            raise ValueError("expected a list with each request's number of candidates")
    except ValueError as error:
        raise InvalidRequest(f"counts: {error}") from None
    return list(sizes.tolist())


def count_rows(candidates: Any, tensors: list[Keyed], dense: list[NamedDense]) -> int:
    if tensors:
        return tensors[0].bags
    if dense:
        return len(dense[0].values)
    return len(candidates) if isinstance(candidates, list | tuple) else 0


def count_requests(request: Any, tensors: list[Keyed], dense: list[NamedDense]) -> int:
    """A flat dense feature is taken for a single request's, as a flat list of ids is."""
    return count_rows(request, tensors, [each for each in dense if each.values.ndim > 1]) or 1


def check_candidates(tensors: list[Keyed], dense: list[NamedDense], rows: int) -> None:
    check_bags(tensors, rows, "candidates")
    for each in dense:
        if each.values.ndim > 1 and len(each.values) != rows:
            why = f"has {len(each.values)} rows, not {rows}"
            raise InvalidRequest(f"dense feature {each.name!r} {why}", feature=each.name)


def read_exclude(exclude: Any, requests: int) -> list[Keyed]:
    def listed(keys: Any) -> Any:
        return list(keys) if isinstance(keys, Set) else keys

    keys = listed(exclude)
    if isinstance(keys, list | tuple) and not all(isinstance(k, Integral) for k in keys[:1]):
        keys = list(map(listed, keys))
    elif requests > 1 and (isinstance(keys, list | tuple) or getattr(keys, "ndim", 0) == 1):
        keys = [keys] * requests
    tensors = read_side({EXCLUDE: keys}, single_bag=requests == 1)
    check_bags(tensors, requests, "request(s); give a list of keys for each")
    return tensors


def catalog_check(
    model: str, version: int | None, dense: list[str], timeout: float | None
) -> Call[None]:
    """Unless the catalog has these features, the zeros of rows that omit them would be scored."""
    lookup = metadata(model, version)

    def read(wire: bytes) -> None:
        catalog = lookup.read(wire).catalog
        for name in dense:
            if catalog is None or name not in catalog.features:
                raise uneven_rows(name)

    return Call(lookup.rpc, lookup.request, read, timeout)


def names(value: Iterable[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def predict(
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
    exclude: Any = None,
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

    With a catalog, a candidate needs only its key and the features that the catalog lacks, and
    `top_k` adds the keys as "top_k.ids". `candidates=sparch.ALL` ranks the whole catalog, apart
    from the keys in `exclude`. It needs `top_k`, and takes no `counts`: for several requests,
    give `request` a row for each, and `exclude` either that or one flat list for them all.
    """
    chosen = (outputs,) if isinstance(outputs, str) else tuple(outputs)
    pieces = [encode_options(model, version, dtype, chosen, top_k, top_k_output)]
    request, request_dense = split_dense(request)
    request_side = read_side(request, single_bag=counts is None)
    candidate_side: list[Keyed] = []
    dense: list[NamedDense] = []
    omitted = find_omitted(candidates)
    if candidates is ALL:
        if top_k is None or counts is not None:
            raise InvalidRequest("sparch.ALL needs top_k=, and takes no counts=")
        sizes = [-1] * count_requests(request, request_side, request_dense)
        check_bags(request_side, len(sizes), "request(s)")
        request_side += [] if exclude is None else read_exclude(exclude, len(sizes))
    else:
        if exclude is not None:
            raise InvalidRequest("exclude= needs candidates=sparch.ALL")
        candidates, dense = split_dense(candidates)
        candidate_side = read_side(candidates)
        sizes = (
            [count_rows(candidates, candidate_side, dense)]
            if counts is None
            else read_counts(counts)
        )
        check_bags(request_side, len(sizes), "request(s); several need counts=")
        check_candidates(candidate_side, dense, sum(sizes))

    fields = message("PredictRequest")(candidates=sizes)
    for name, keys in groups.items() if groups else ():
        fields.groups.add(name=name, keys=names(keys))
    for each in request_dense:
        if each.partial:
            raise uneven_rows(each.name)
    for each in request_dense + dense:
        fields.dense_features.add(name=each.name, values=each.values.tobytes())
    for name, marks in omitted.items():
        fields.omitted.add(name=name, candidates=marks)
    pieces.append(fields.SerializeToString())
    for field, side in (REQUEST_FEATURES, request_side), (CANDIDATE_FEATURES, candidate_side):
        for tensor in side:
            pieces += encode_tensor(field, tensor)
    call = Call(PREDICT, b"".join(pieces), _replies.read_outputs, timeout)
    if omitted and (partial := [each.name for each in dense if each.partial]):
        call.check = catalog_check(model, version, partial, timeout)
    return call


def learn(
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
    if not isinstance(gradients, Mapping) or not gradients:
        raise InvalidRequest("gradients must be a dict by output name, with at least one entry")
    groups = groups or {}
    outputs = [name for name in gradients if name not in groups]
    parts = []
    for name in [*outputs, *groups]:
        if gradients.get(name) is None:
            raise InvalidRequest(f"output {name!r} has no gradient")
        try:
            parts.append(np.asarray(to_numpy(gradients[name]), "<f4").tobytes())
        except (ValueError, TypeError) as error:
            raise InvalidRequest(f"the gradient of {name!r}: {error}") from None
    forward = predict(
        model, request, candidates, counts=counts, outputs=outputs, groups=groups, version=version
    )
    wire = message("LearnRequest")(
        request=forward.request,
        gradients=b"".join(parts),
        learning_rate=learning_rate,
        epsilon=epsilon,
    )
    return Call(LEARN, wire.SerializeToString(), _replies.read_step, timeout, forward.check)


def metadata(model: str, version: int | None = None) -> Call[Metadata]:
    """Describes a model's features and outputs. By default, the version is the newest."""
    wire = message("GetModelMetadataRequest")(model=model, version=version or 0)
    return Call("Inference/GetModelMetadata", wire.SerializeToString(), _replies.read_metadata)


def models() -> Call[dict[str, list[int]]]:
    """Returns the versions that are served, by model name."""
    return Call("Inference/ListModels", b"", _replies.read_models)
