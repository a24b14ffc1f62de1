"""Converts the forms in which callers give features to flat arrays of lengths, ids and weights."""

import collections
import contextlib
import itertools
import numbers
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sparch.errors import InvalidRequest

Integers = NDArray[np.signedinteger[Any]]
INT64, INTEGER_TYPES = np.dtype("<i8"), (int, np.integer)
# These are the wire's integer types, each with the unsigned type of its size.
UNSIGNED: dict[np.dtype[Any], np.dtype[Any]] = {
    np.dtype("<i4"): np.dtype("<u4"),
    np.dtype("<i8"): np.dtype("<u8"),
}


@dataclass(frozen=True)
class Jagged:
    """One feature's bags, back to back. Give `lengths`, or `offsets` with one more entry."""

    values: ArrayLike
    lengths: ArrayLike | None = None
    weights: ArrayLike | None = None
    offsets: ArrayLike | None = None


@dataclass(frozen=True)
class Dense:
    """A dense feature's floats, [rows] or [rows, dim]. A single request may give just [dim]."""

    values: ArrayLike


@dataclass(slots=True)
class NamedDense:
    name: str
    values: NDArray[np.float32]
    # If true, it was given row by row, and the rows that left it out hold zeros.
    partial: bool = False


@dataclass(slots=True)
class Keyed:
    """Features in the wire's layout: `lengths` is [keys, bags]."""

    keys: Sequence[str]
    lengths: Integers
    values: Integers
    weights: NDArray[np.float32] | None = None

    @property
    def bags(self) -> int:
        return int(self.lengths.shape[1])

    def split(self) -> list["Keyed"]:
        """Returns a separate tensor for each key."""
        ends = np.cumsum(self.lengths.sum(axis=1)).tolist()
        return [
            Keyed(
                [key],
                self.lengths[k : k + 1],
                self.values[start:end],
                None if self.weights is None else self.weights[start:end],
            )
            for k, (key, start, end) in enumerate(zip(self.keys, [0, *ends], ends, strict=False))
        ]

    def take(self, bags: Integers) -> "Keyed":
        """Returns the bags at these positions. This tensor must have a single key."""
        positions, lengths = take_bags(self.lengths[0], bags)
        weights = None if self.weights is None else self.weights[positions]
        return Keyed(self.keys, lengths[None], self.values[positions], weights)


def take_bags(lengths: Integers, bags: Integers) -> tuple[Integers, Integers]:
    """Returns the positions of the items in `bags`, and the lengths of those bags."""
    taken = lengths[bags]
    shifts = (np.cumsum(lengths) - lengths)[bags] - (np.cumsum(taken) - taken)
    return np.arange(taken.sum()) + np.repeat(shifts, taken), taken


def group_requests(
    rows: int, features: Sequence[Keyed], dense: Sequence[NamedDense] = ()
) -> tuple[list[Keyed | NamedDense], Integers]:
    """Merges neighbouring rows with equal request-only features, each of a single key.

    It returns those features with a row per request, and each request's number of candidates.
    """
    if rows == 0:  # An RPC must have at least one request.
        empty = [replace(f, lengths=np.zeros((1, 1), np.int32)) for f in features]
        zeros = [replace(d, values=np.zeros((1, d.values.shape[1]), np.float32)) for d in dense]
        return [*empty, *zeros], np.zeros(1, int)
    starts = np.arange(rows) == 0
    for feature in features:
        lengths = feature.lengths[0]
        starts[1:] |= lengths[1:] != lengths[:-1]
        row = np.repeat(np.arange(rows), lengths)
        before = np.maximum(np.arange(len(row)) - lengths[row], 0)
        for values in (feature.values, feature.weights):
            if values is not None:
                starts[row[values != values[before]]] = True
    for each in dense:
        starts[1:] |= (each.values[1:] != each.values[:-1]).any(axis=1)
    firsts = np.flatnonzero(starts)
    kept = [replace(each, values=each.values[firsts]) for each in dense]
    return [*(feature.take(firsts) for feature in features), *kept], np.diff(firsts, append=rows)


def to_numpy(value: Any) -> Any:
    if isinstance(value, np.ma.MaskedArray):
        raise ValueError("a masked array would lose its mask; leave those ids out instead")
    if not hasattr(value, "detach"):
        return value
    return (value.float() if "bfloat16" in str(value.dtype) else value).numpy(force=True)


def exact_integer(value: Any) -> int:
    if isinstance(value, numbers.Integral) and -(2**63) <= int(value) < 2**64:
        return int(value) % 2**64
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value) % 2**64
    raise ValueError(f"{value!r} is not a 64-bit integer")


def integers(value: Any) -> Integers:
    """Converts to int32 or int64 without going through floats. uint64 ids keep their bits."""
    value = to_numpy(value)
    array = np.asarray(value)
    if array.dtype.kind in "iu":
        return array if array.dtype in UNSIGNED else array.astype("<i8")
    if isinstance(value, np.ndarray) and array.dtype.kind == "f" and array.dtype != np.float64:
        raise ValueError(f"{array.dtype} cannot hold ids exactly")
    objects = np.asarray(value, dtype=object)
    exact = np.array([exact_integer(item) for item in objects.flat], dtype=np.uint64)
    return exact.view(np.int64).reshape(objects.shape)


def floats(value: Any) -> NDArray[np.float32] | None:
    return None if value is None else np.asarray(to_numpy(value), dtype=np.float32).reshape(-1)


def lengths_of(lengths: Any, offsets: Any, count: int) -> Integers:
    if lengths is not None:
        return integers(lengths).reshape(-1)
    if offsets is None:
        raise ValueError("it has neither lengths nor offsets")
    bounds = integers(offsets)
    if bounds.ndim != 1 or len(bounds) == 0 or bounds[0] != 0 or bounds[-1] != count:
        raise ValueError(f"offsets must run from 0 to the number of values, {count}")
    return np.diff(bounds)


def all_within(lengths: Integers, most: int) -> bool:
    """Returns whether all are from 0 to `most`. As an unsigned number, a negative one is huge."""
    return bool(lengths.view(UNSIGNED[lengths.dtype]).max(initial=0) <= most)


def validated(keyed: Keyed) -> Keyed:
    """Checks the sizes. The server does too, but tensors are split and joined before that."""
    count = len(keyed.values)
    if not all_within(keyed.lengths, count):
        raise ValueError(f"a length is negative, or above the number of values, {count}")
    if keyed.lengths.sum() != count:
        raise ValueError(f"lengths add up to {keyed.lengths.sum()}, but there are {count} values")
    if keyed.weights is not None and len(keyed.weights) != count:
        raise ValueError(f"{count} ids have {len(keyed.weights)} weights")
    return keyed


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def ids_and_weights(value: Mapping[str, Any]) -> tuple[Any, Any]:
    if "ids" not in value or not set(value) <= {"ids", "weights"}:
        raise ValueError(f'expected the keys "ids" and "weights", not {list(value)}')
    return value["ids"], value.get("weights")


def flat_ids(value: Any) -> Integers | None:
    """Converts a flat list or array of signed integers cheaply. Anything else gives None."""
    kind = type(value)
    if kind is np.ndarray:
        return value if value.ndim == 1 and value.dtype in UNSIGNED else None
    if kind in (list, tuple, range) and (not value or isinstance(value[0], INTEGER_TYPES)):
        try:
            return np.frombuffer(struct.pack(f"<{len(value)}q", *value), INT64)
        except (struct.error, TypeError):
            pass
    return None


def flatten(rows: Any) -> tuple[list[int], Any]:
    """Returns the lengths and the items of `rows`. Each row is None, one item or a list."""
    rows = to_numpy(rows)
    if isinstance(rows, np.ndarray) and rows.dtype != object and rows.ndim in (1, 2):
        return [rows.shape[1] if rows.ndim == 2 else 1] * len(rows), rows.reshape(-1)
    if not is_list(rows):
        raise ValueError(f"expected a list with an entry for each row, not {rows!r}")
    bags = [[] if row is None else row if is_list(row) else [row] for row in map(to_numpy, rows)]
    return [len(bag) for bag in bags], [item for bag in bags for item in bag]


def from_rows(name: str, rows: Any) -> Keyed:
    weights = None
    if isinstance(rows, Mapping):
        rows, weights = ids_and_weights(rows)
    elif isinstance(rows, list | tuple) and any(isinstance(row, Mapping) for row in rows):
        pairs = (ids_and_weights(r) if isinstance(r, Mapping) else (r, None) for r in rows)
        rows, weights = zip(*pairs, strict=True)
        if all(bag is None for bag in weights):
            weights = None
    lengths, ids = flatten(rows)
    if weights is not None:
        weight_lengths, weights = flatten(weights)
        if weight_lengths != lengths:
            raise ValueError("its weights do not match its ids, bag for bag")
    values = integers(ids)
    if values.ndim != 1:
        raise ValueError("its bags are nested too deeply")
    return Keyed([name], np.array(lengths, np.int32)[None], values, floats(weights))


def from_feature(name: str, value: Any, single_bag: bool) -> Keyed:
    if hasattr(value, "lengths_or_none"):  # TorchRec's JaggedTensor
        value = Jagged(value.values(), value.lengths(), value.weights_or_none())
    if isinstance(value, Jagged):
        values = integers(value.values).reshape(-1)
        lengths = lengths_of(value.lengths, value.offsets, len(values))
        return validated(Keyed([name], lengths[None], values, floats(value.weights)))
    if single_bag and type(value) is dict and value.keys() == {"ids", "weights"}:
        flat, weights = flat_ids(value["ids"]), np.asarray(to_numpy(value["weights"]))
        if flat is not None and weights.shape == flat.shape:
            return Keyed([name], np.array([flat.shape]), flat, floats(weights))
    ids = to_numpy(value.get("ids") if isinstance(value, Mapping) else value)
    already_rows = is_list(ids) and len(ids) > 0 and is_list(ids[0])
    return from_rows(name, [value] if single_bag and not already_rows else value)


def join_flat(features: Mapping[str, Any], single_bag: bool) -> Keyed | None:
    """Joins the unweighted features that are flat lists or arrays, far faster than one by one.

    It returns None if there are none, or if a `Jagged` needs converting or is wrong.
    """
    keys, all_ids, has_jagged = [], [], False
    all_lengths: list[Any] = []
    for name, value in features.items():
        if type(value) is Jagged:
            if value.weights is not None or type(value.lengths) is not np.ndarray:
                continue
            ids, own, has_jagged = flat_ids(value.values), value.lengths, True
        else:
            ids, own = flat_ids([value] if single_bag and type(value) is int else value), None
        if ids is not None:
            if own is None and not single_bag:
                own = np.frombuffer(b"\1\0\0\0" * len(ids), "<i4")
            keys.append(name)
            all_lengths.append((len(ids),) if own is None else own)
            all_ids.append(ids)
    if not keys:
        return None
    try:
        lengths = np.array(all_lengths)
    except ValueError:
        return None
    values = all_ids[0] if len(keys) == 1 else np.concatenate(all_ids)
    fits = not has_jagged or (
        lengths.ndim == 2
        and lengths.dtype in UNSIGNED
        and all_within(lengths, len(values))
        and lengths.sum(axis=1).tolist() == list(map(len, all_ids))
    )
    return Keyed(keys, lengths, values) if fits else None


def from_torchrec(tensor: Any) -> list[Keyed]:
    keys, values = list(tensor.keys()), integers(tensor.values())
    lengths = lengths_of(tensor.lengths_or_none(), tensor.offsets_or_none(), len(values))
    weights = floats(tensor.weights_or_none())
    inverse = tensor.inverse_indices_or_none()
    if not keys:
        return []
    strides = list(tensor.stride_per_key())
    if inverse is None:
        if len(set(strides)) > 1:
            raise ValueError("its batch size varies by key, but it has no inverse_indices")
        return [validated(Keyed(keys, lengths.reshape(len(keys), -1), values, weights))]

    # Each key keeps only its distinct bags; inverse_indices picks one for each row.
    picks = dict(zip(inverse[0], integers(inverse[1]), strict=True))
    expanded, first_id = [], 0
    for key, own in zip(keys, np.split(lengths, np.cumsum(strides)[:-1]), strict=True):
        if key not in picks or np.any((picks[key] < 0) | (picks[key] >= len(own))):
            raise ValueError(f"inverse_indices do not pick bags of feature {key!r}")
        ids = slice(first_id, first_id := first_id + int(own.sum()))
        distinct = Keyed([key], own[None], values[ids], None if weights is None else weights[ids])
        expanded.append(validated(distinct).take(picks[key]))
    return expanded


def is_torchrec(value: Any) -> bool:
    return hasattr(value, "stride_per_key")


@contextlib.contextmanager
def converting(name: str, kind: str = "feature") -> Iterator[None]:
    """Turns a failure to convert the feature `name` into an InvalidRequest that names it."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise InvalidRequest(f"{kind} {name!r}: {error}", feature=name) from None


def from_dict(features: Mapping[str, Any], single_bag: bool) -> list[Keyed]:
    joined = join_flat(features, single_bag)
    if joined and len(joined.keys) == len(features):
        return [joined]
    tensors, done = [], set(joined.keys if joined else ())
    for name, value in features.items():
        if name not in done:
            with converting(name):
                tensors.append(from_feature(name, value, single_bag))
        elif joined and name == joined.keys[0]:
            tensors.append(joined)
    return tensors


def read_side(features: Any, single_bag: bool = False) -> list[Keyed]:
    """Takes every form that Client.predict does. With `single_bag`, a flat list is one bag."""
    if features is None:
        return []
    if type(features) is dict:
        return from_dict(features, single_bag)
    if isinstance(features, list | tuple):
        if not all(isinstance(row, Mapping) for row in features):
            return [keyed for part in features for keyed in read_side(part, single_bag)]
        names = dict.fromkeys(name for row in features for name in row)
        return from_dict({name: [row.get(name) for row in features] for name in names}, False)
    if isinstance(features, Keyed):
        return [features]
    if is_torchrec(features):
        try:
            return from_torchrec(features)
        except ValueError as error:
            raise InvalidRequest(f"the tensor of features {features.keys()}: {error}") from None
    if not isinstance(features, Mapping):
        kind = type(features).__name__
        raise InvalidRequest(f"expected a dict or a KeyedJaggedTensor, not {kind}")
    return from_dict(features, single_bag)


def uneven_rows(name: str) -> InvalidRequest:
    why = "every row needs it, with as many values as the others, unless a catalog has it"
    return InvalidRequest(f"dense feature {name!r}: {why}", feature=name)


def stack_rows(name: str, given: Mapping[int, Any], rows: Sequence[Any]) -> NamedDense:
    """`given` has the values of a dense feature, by the numbers of the `rows` that have any."""
    widths = set(map(len, given.values()))
    if len(widths) > 1 or len(given) != sum(name in row for row in rows):
        raise uneven_rows(name)
    values = np.zeros((len(rows), widths.pop()), np.float32)
    values[list(given)] = list(given.values())
    return NamedDense(name, values, partial=len(given) < len(rows))


def find_omitted(features: Any) -> dict[str, bytes]:
    """Finds the features that only some rows give. Each has a 1 for every row that omits it."""
    if not isinstance(features, list | tuple):
        return {}
    if not all(isinstance(row, Mapping) for row in features):
        return {name: marks for part in features for name, marks in find_omitted(part).items()}
    counts = collections.Counter(itertools.chain.from_iterable(features))
    partial = (name for name, count in counts.items() if count < len(features))
    return {name: bytes(name not in row for row in features) for name in partial}


def split_dense(features: Any) -> tuple[Any, list[NamedDense]]:
    """Returns `features` without the dense ones, and then the dense ones."""
    if type(features) is dict and not any(isinstance(v, Dense) for v in features.values()):
        return features, []
    if isinstance(features, NamedDense):
        return None, [features]
    if isinstance(features, Mapping):
        sparse, dense = {}, []
        for name, value in features.items():
            if isinstance(value, Dense):
                with converting(name, "dense feature"):
                    array = np.asarray(to_numpy(value.values), np.float32)
                dense.append(NamedDense(name, np.atleast_1d(array)))
            else:
                sparse[name] = value
        return sparse, dense
    if not isinstance(features, list | tuple):
        return features, []
    parts = [split_dense(part) for part in features]
    dense = [each for _, own in parts for each in own]
    if all(isinstance(row, Mapping) for row in features):
        rows: dict[str, dict[int, Any]] = {}
        for row, (_, own) in enumerate(parts):
            for each in own:
                rows.setdefault(each.name, {})[row] = each.values.reshape(-1)
        dense = [stack_rows(name, given, features) for name, given in rows.items()]
    return [rest for rest, _ in parts], dense


def check_bags(tensors: Iterable[Keyed], expected: int, what: str) -> None:
    for tensor in tensors:
        if tensor.bags != expected:
            name, why = tensor.keys[0], f"has {tensor.bags} bags, for {expected} {what}"
            raise InvalidRequest(f"feature {name!r} {why}", feature=name)
