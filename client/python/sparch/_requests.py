"""Builds the request messages."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sparch._features import (
    Keyed,
    NamedDense,
    check_bags,
    integers,
    read_side,
    split_dense,
    to_numpy,
)
from sparch._protos import message
from sparch.errors import InvalidRequest


def to_proto(tensor: Keyed) -> dict[str, object]:
    return {
        "keys": tensor.keys,
        "lengths": tensor.lengths.tobytes(),
        "values": tensor.values.tobytes(),
        "weights": b"" if tensor.weights is None else tensor.weights.tobytes(),
        "lengths_type": f"TYPE_INT{tensor.lengths.itemsize * 8}",
        "values_type": f"TYPE_INT{tensor.values.itemsize * 8}",
    }


def count_rows(candidates: Any, tensors: list[Keyed], dense: list[NamedDense]) -> int:
    if tensors:
        return tensors[0].bags
    if dense:
        return len(dense[0].values)
    return len(candidates) if isinstance(candidates, list | tuple) else 0


def names(value: Iterable[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def predict_request(
    model: str,
    request: Any,
    candidates: Any,
    counts: Any,
    outputs: Sequence[str],
    groups: Mapping[str, Sequence[str]] | None,
    dtype: str,
    version: int | None,
    top_k: int | None = None,
    top_k_output: str | None = None,
) -> Any:
    if dtype not in ("fp32", "fp16", "bf16"):
        raise InvalidRequest(f'dtype must be "fp32", "fp16" or "bf16", not {dtype!r}')
    if top_k is not None and not 0 < top_k < 2**31:
        raise InvalidRequest(f"top_k must be at least 1, not {top_k}")
    (request, request_dense), (candidates, dense) = split_dense(request), split_dense(candidates)
    request_side = read_side(request, single_bag=counts is None)
    candidate_side = read_side(candidates)
    if counts is None:
        counts = [count_rows(candidates, candidate_side, dense)]
    try:
        sizes = integers(counts)
        if sizes.ndim != 1 or np.any((sizes < 0) | (sizes >= 2**31)):
            raise ValueError("expected a list with each request's number of candidates")
    except ValueError as error:
        raise InvalidRequest(f"counts: {error}") from None
    check_bags(request_side, len(sizes), "request(s); several need counts=")
    check_bags(candidate_side, int(sizes.sum()), "candidates")
    for each in dense:
        if each.values.ndim > 1 and len(each.values) != sizes.sum():
            why = f"has {len(each.values)} rows, not {sizes.sum()}"
            raise InvalidRequest(f"dense feature {each.name!r} {why}", feature=each.name)
    return message("PredictRequest")(
        model=model,
        version=version or 0,
        candidates=sizes.tolist(),
        request_features=map(to_proto, request_side),
        candidate_features=map(to_proto, candidate_side),
        outputs=names(outputs),
        groups=[{"name": name, "keys": names(keys)} for name, keys in (groups or {}).items()],
        output_type=f"TYPE_{dtype.upper()}",
        dense_features=[
            {"name": d.name, "values": d.values.tobytes()} for d in request_dense + dense
        ],
        top_k={"k": top_k, "output": top_k_output} if top_k or top_k_output else None,
    )


def learn_request(
    model: str,
    request: Any,
    candidates: Any,
    counts: Any,
    groups: Mapping[str, Sequence[str]] | None,
    version: int | None,
    gradients: Mapping[str, Any],
    learning_rate: float,
    epsilon: float | None,
) -> Any:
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
    forward = predict_request(model, request, candidates, counts, outputs, groups, "fp32", version)
    return message("LearnRequest")(
        request=forward.SerializeToString(),
        gradients=b"".join(parts),
        learning_rate=learning_rate,
        epsilon=epsilon,
    )
