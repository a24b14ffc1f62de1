"""Finds a table's optimizer state in a training checkpoint, and reads it a few rows at a time."""

from collections.abc import Iterator

import torch

from sparch._export.sources import WRAPPERS, Source
from sparch.errors import ExportError

# Each part of the state has one name in TorchRec's fused optimizer, and one in an ordinary one.
PARTS = {
    "SGD": [],
    "ROWWISE_ADAGRAD": [("momentum1", "sum")],
    "ADAGRAD": [("momentum1", "sum")],
    "ADAM": [("momentum1", "exp_avg"), ("exp_avg_sq", "exp_avg_sq")],
}


def state_bytes(optimizer: str, dim: int) -> int:
    return 4 * len(PARTS[optimizer]) * (1 if optimizer == "ROWWISE_ADAGRAD" else dim)


def unwrapped(key: str) -> str:
    """Removes wrappers from a key, because optimizers and state_dicts name different ones."""
    return ".".join(part for part in key.split(".") if part not in WRAPPERS)


class RowReader:
    """Reads any number of rows as bytes, since two tensors' chunks may end at different rows."""

    def __init__(self, chunks: Iterator[torch.Tensor]) -> None:
        self.chunks, self.rest = chunks, next(chunks)

    def take(self, count: int) -> torch.Tensor:
        while len(self.rest) < count:
            self.rest = torch.cat([self.rest, next(self.chunks)])
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken.reshape(-1).view(torch.uint8).view(count, -1)


class StateFinder:
    """State is at `[any prefix.]state.<the weight's key>.[<table>.]<part>`."""

    def __init__(self, source: Source, weights: Source, prefix: str) -> None:
        self.source, self.prefix = source, prefix
        self.weights = set(map(unwrapped, weights.names))
        self.by_ending: dict[str, list[str]] = {}
        for key in source.names:
            _, found, ending = f".{key}".partition(".state.")
            if found:
                self.by_ending.setdefault(unwrapped(ending), []).append(key)

    def parameters(self, key: str) -> Iterator[str]:
        """Yields the optimizer's possible names for `key`. It may lack the start of the prefix."""
        parts = key.split(".")
        for cut in range(self.prefix.count(".") + 1):
            # A shorter name may belong to an outer module of the same name.
            outer = {unwrapped(".".join(parts[:kept] + parts[cut:])) for kept in range(cut)}
            if self.weights.isdisjoint(outer - {unwrapped(key)}):
                yield unwrapped(".".join(parts[cut:]))

    def candidates(self, key: str, fused: str, ordinary: str) -> list[str]:
        table = key.split(".")[-2:][0]
        for parameter in self.parameters(key):
            endings = (unwrapped(f"{parameter}.{table}.{fused}"), f"{parameter}.{ordinary}")
            if found := [name for end in endings for name in self.by_ending.get(end, [])]:
                return found
        return []

    def find(self, name: str, key: str, optimizer: str, rows: int, dim: int) -> list[str]:
        """Returns the keys of the optimizer state of table `name`, whose weights are at `key`."""

        def error(why: str) -> ExportError:
            return ExportError(f"table {name!r}: {why}")

        if optimizer not in PARTS:
            raise error("its optimizer is unknown, so its state cannot be kept")
        rowwise = optimizer == "ROWWISE_ADAGRAD"
        shapes = [(rows,), (rows, 1)] if rowwise else [(rows, dim)]
        keys = []
        for fused, ordinary in PARTS[optimizer]:
            found = self.candidates(key, fused, ordinary)
            if not found:
                raise error(
                    f"the checkpoint has no {optimizer} state for it, such as "
                    f"state.{key.removeprefix(self.prefix)}.{key.split('.')[-2:][0]}.{fused}"
                )
            if len(found) > 1:
                raise error(f"its state could be any of {found}")
            spec = self.source.spec(found[0])
            if spec.shape not in shapes or not spec.dtype.is_floating_point:
                by_columns = rowwise and len(spec.shape) == 1 and spec.shape[0] % rows == 0
                raise error(
                    f"{optimizer} state is {shapes[0]} in floats, but {found[0]} is {spec.shape} "
                    f"in {spec.dtype}" + "; column shards each have their own" * by_columns
                )
            keys += found
        # Adam's first moments have the name and the shape of Adagrad's sums.
        if optimizer == "ADAGRAD" and (more := self.candidates(key, *PARTS["ADAM"][1])):
            raise error(f"it is declared ADAGRAD, but the checkpoint has {more[0]}")
        return keys
