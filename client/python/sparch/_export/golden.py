"""Golden requests, answered by PyTorch's own embedding modules."""

import itertools
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from sparch._export import formats
from sparch._export.config import Use
from sparch._protos import enum_of
from sparch.errors import ExportError

SKIPPED = -1


@dataclass
class IdSpace:
    """What the ids of a table mean."""

    name: str
    rows: int
    rule: str
    unknown_row: int | None = None
    # An id map, sorted by id.
    map_ids: torch.Tensor | None = None
    map_rows: torch.Tensor | None = None

    def own_row(self, id_: int) -> int | None:
        if self.map_ids is None or self.map_rows is None:
            return id_ if 0 <= id_ < self.rows else None
        at = min(int(torch.searchsorted(self.map_ids, id_)), len(self.map_ids) - 1)
        return int(self.map_rows[at]) if self.map_ids[at] == id_ else None

    def row(self, id_: int) -> int | None:
        """None if the id is rejected."""
        for row in (self.own_row(id_), self.unknown_row):
            if row is not None:
                return row
        stand_ins = {
            "SKIP": SKIPPED,
            "ROW_ZERO": SKIPPED if id_ == -1 else 0,
            "MODULO": id_ % self.rows,
        }
        return stand_ins.get(self.rule)

    def some_ids(self, generator: random.Random) -> list[int]:
        count = self.rows if self.map_ids is None else len(self.map_ids)
        picks = [0, count - 1, *(generator.randrange(count) for _ in range(30))]
        return picks if self.map_ids is None else self.map_ids[picks].tolist()


@dataclass
class Request:
    candidates: list[int]
    bags: dict[str, list[list[int]]] = field(default_factory=dict)
    weights: dict[str, list[list[float]]] = field(default_factory=dict)


def feature_ids(
    uses: list[Use], spaces: Mapping[str, IdSpace], generator: random.Random
) -> tuple[list[int], list[int]]:
    """Ids that all of a feature's tables have, and odd ones that none of them rejects."""
    own = [spaces[use.lookup.table] for use in uses]
    padding = {use.lookup.padding_id for use in uses if use.lookup.HasField("padding_id")}
    pool = [id_ for space in own for id_ in space.some_ids(generator) if id_ not in padding]
    plain = [
        i for i in pool if all(s.own_row(i) is not None or s.unknown_row is not None for s in own)
    ]
    # Padding would give the parts of a duplicate sequence key different lengths.
    odd = [-1, 2**32 + 1, own[0].rows, *padding]
    odd = [i for i in odd if not (i in padding and any(use.sequence for use in uses))]

    def accepted(id_: int, use: Use) -> bool:
        is_padding = use.lookup.HasField("padding_id") and id_ == use.lookup.padding_id
        return is_padding or spaces[use.lookup.table].row(id_) is not None

    return plain, [id_ for id_ in odd if all(accepted(id_, use) for use in uses)]


def make_requests(
    uses: list[Use], spaces: Mapping[str, IdSpace], positions: Mapping[int, torch.Tensor]
) -> list[Request]:
    """The first has two requests of one candidate, with short bags of plain ids."""
    generator = random.Random(1)
    # Candidate counts, the lengths of request-only and of candidate bags, and the share of odd ids.
    plans = [
        ([1, 1], [2, 1], [1, 2], 0),
        ([2, 0, 1], [0, 3, 1], [4, 0, 1], 0.3),
        ([2], [70], [9, 1], 0.05),
    ]
    requests = [Request(candidates) for candidates, *_ in plans]
    by_feature: dict[str, list[int]] = {}
    for index, use in enumerate(uses):
        by_feature.setdefault(use.lookup.feature, []).append(index)
    for feature, indices in by_feature.items():
        own = [uses[index] for index in indices]
        plain, odd = feature_ids(own, spaces, generator)
        uncut = [
            i
            for i in indices
            if i in positions and not 0 < uses[i].lookup.max_length <= len(positions[i])
        ]
        longest = min((len(positions[i]) for i in uncut), default=70) if plain else 0
        next_plain = itertools.cycle(plain).__next__
        for request, (_, user_lengths, item_lengths, share) in zip(requests, plans, strict=True):
            request.bags[feature] = bags = [
                [
                    generator.choice(odd) if odd and generator.random() < share else next_plain()
                    for _ in range(min(length, longest))
                ]
                for length in (user_lengths if own[0].request_only else item_lengths)
            ]
            if any(use.lookup.weighted for use in own):
                request.weights[feature] = [
                    [generator.randint(-64, 64) / 16 for _ in bag] for bag in bags
                ]
    return requests


@dataclass
class Resolved:
    """A lookup's bags as rows and weights."""

    lengths: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)


def resolve(
    lookup: Any, request: Request, space: IdSpace, positions: torch.Tensor | None
) -> Resolved:
    resolved = Resolved()
    for b, bag in enumerate(request.bags[lookup.feature]):
        weights = request.weights[lookup.feature][b] if lookup.weighted else [1.0] * len(bag)
        items = list(zip(bag, weights, strict=True))
        if lookup.HasField("padding_id"):
            items = [item for item in items if item[0] != lookup.padding_id]
        if limit := lookup.max_length:
            items = items[-limit:] if enum_of(lookup, "keep") == "KEEP_LAST" else items[:limit]
        if not items and lookup.HasField("default_id"):
            items = [(lookup.default_id, 1.0)]
        resolved.lengths.append(len(items))
        for position, (id_, weight) in enumerate(items):
            row = space.row(id_)
            assert row is not None  # the requests and default ids are chosen so
            resolved.rows.append(row)
            resolved.weights.append(weight if positions is None else float(positions[position]))
    return resolved


def check_default(lookup: Any, space: IdSpace) -> None:
    stands_in = space.unknown_row is not None or space.rule == "MODULO"
    if lookup.HasField("default_id") and space.own_row(lookup.default_id) is None and not stands_in:
        raise ExportError(
            f"feature {lookup.feature!r}: default_id {lookup.default_id} "
            f"is not in table {space.name!r}"
        )


@dataclass
class Answer:
    values: torch.Tensor
    # The sum of the sizes of each value's terms, and how often one is rounded at most.
    magnitudes: torch.Tensor
    roundings: torch.Tensor
    lengths: list[int]

    @property
    def tolerances(self) -> torch.Tensor:
        """For PyTorch's fp32 rounding and sparch's, in any order of summation."""
        return (2 * self.roundings * 2**-24 * self.magnitudes).nan_to_num(0, 0)


def answer(
    lookup: Any, bags: Resolved, rows: list[int], packed: torch.Tensor, format_: str, dim: int
) -> Answer:
    """`packed` holds `rows` of the lookup's table."""
    index = {row: at for at, row in enumerate([*rows, SKIPPED])}
    ids = torch.tensor([index[row] for row in bags.rows], dtype=torch.int64)
    lengths, weights = torch.tensor(bags.lengths), torch.tensor(bags.weights)
    pooling = enum_of(lookup, "pooling")

    def run(table: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        table = torch.cat([table, torch.zeros(1, dim)])
        if pooling == "NONE":
            return nn.Embedding(len(table), dim, _weight=table).forward(ids).detach()
        # PyTorch has no weighted mean; FBGEMM divides the weighted sum by the length.
        plain = bool((factors == 1).all())
        module = nn.EmbeddingBag(
            len(table), dim, mode=pooling.lower() if plain else "sum", _weight=table
        )
        result = module.forward(
            ids, lengths.cumsum(0) - lengths, None if plain else factors
        ).detach()
        return result / lengths.clamp(min=1)[:, None] if pooling == "MEAN" and not plain else result

    values, sizes = formats.decode(packed, format_, dim)
    counts = torch.ones(len(ids)) if pooling == "NONE" else lengths
    return Answer(
        run(values, weights), run(sizes, weights.abs()), 2 * counts[:, None] + 3, bags.lengths
    )
