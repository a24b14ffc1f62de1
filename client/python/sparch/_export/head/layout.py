"""What is known of a value in a head's graph, whichever candidates and requests it is run on."""

from dataclasses import dataclass
from typing import Any

CANDIDATES, REQUESTS = "candidates", "requests"


def ids_of(sequence: str) -> str:
    """Names the rows of a sequence that is not padded."""
    return f"ids of {sequence}"


@dataclass(frozen=True)
class Rows:
    """An axis that is [outer, rows, inner], flattened. It has a row for each of `of`."""

    of: str
    outer: int = 1
    inner: int = 1


Dim = int | Rows


class UnprovedError(Exception):
    """Its message completes a sentence that starts with an operator's name."""


@dataclass(frozen=True)
class Value:
    """A tensor in which each row depends only on that row's inputs, and on its request's.

    At most one axis has rows, and the others have fixed sizes. A value with no rows is a constant.
    The two exceptions, `items` that count rows and `request_numbers`, have only a few valid uses.
    """

    type: int
    shape: tuple[Dim, ...]
    # The elements of a small int64 tensor, if they are known. Rows stand for that axis's size.
    items: tuple[Dim, ...] | None = None
    # Whether each element is the position of its row's request among those of the run.
    request_numbers: bool = False
    # If this is a sequence's lengths, the rows that it counts.
    lengths_of: str | None = None

    def __post_init__(self) -> None:
        if sum(isinstance(dim, Rows) for dim in self.shape) > 1:
            raise UnprovedError("pairs rows with each other")

    @property
    def rows(self) -> Rows | None:
        return next((dim for dim in self.shape if isinstance(dim, Rows)), None)

    @property
    def counts_rows(self) -> bool:
        return any(isinstance(item, Rows) for item in self.items or ())


@dataclass(eq=False, repr=False)
class Node:
    """An operator with its inputs. It also stands for those of its outputs that are unproved."""

    op: str
    # Each is a Value, a Node, or None if it is left out.
    inputs: list[Any]
    attributes: dict[str, Any]
    # Names the first operator on the way here that could not be proved, and says why.
    obstacle: str = ""

    def rank(self, index: int) -> int:
        return len(self.inputs[index].shape)

    def ints(self, index: int) -> list[int]:
        """Returns the elements of a constant input, or none if it is left out."""
        value = self.inputs[index] if index < len(self.inputs) else None
        if value is None:
            return []
        if value.items is None or value.counts_rows:
            raise UnprovedError("has a parameter that is not a known constant")
        return list(value.items)
