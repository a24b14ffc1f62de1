"""Id maps as a server holds them, and the difference between two."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

# The row of an id that is not in the map.
ABSENT = -1
WORD = 2**64


def murmur_hash(key: int) -> int:
    """This is MurmurHash in sparse_arch/tables/buckets.h."""

    def rotate(bits: int, count: int) -> int:
        return (bits % WORD << count | bits % WORD >> 64 - count) % WORD

    def avalanche(bits: int) -> int:
        for factor in 0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53:
            bits = (bits ^ bits >> 33) * factor % WORD
        return bits ^ bits >> 33

    low = (
        rotate(rotate(key * 0x87C37B91114253D5, 31) * 0x4CF5AD432745937F, 27) * 5 + 0x52DCE729
    ) % WORD
    high = (low * 5 + 0x38495AB5) % WORD ^ 16
    low = ((low ^ 16) + high) % WORD
    second = avalanche((high + low) % WORD)
    first = (avalanche(low) + second) % WORD
    return first ^ (second + first) % WORD


def fallback_row(buckets: Any, id_: int) -> int:
    """Returns the row of an unknown id, by the Buckets of a config."""
    count, bits = len(buckets.bounds) - 1, id_ % WORD
    local, bucket = divmod(id_, count)
    if buckets.ids_per_bucket:
        bucket, local = divmod(bits, buckets.ids_per_bucket)
        bucket = bucket if bucket < count else bits % count
    start, end = buckets.bounds[bucket : bucket + 2]
    rows = buckets.fallback_rows or end - start
    return int(end - rows + murmur_hash(local if buckets.hash_local_ids else id_) % rows)


@dataclass(frozen=True)
class IdMap:
    ids: torch.Tensor  # These are ascending.
    rows: torch.Tensor

    @classmethod
    def of(cls, layers: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Self:
        """Merges pairs of ids and rows. The first entry of an id wins, as for MCH's empty slots."""
        ids, rows = (torch.cat(part).long() for part in zip(*layers, strict=True))
        ids, order = ids.sort(stable=True)
        rows = rows[order]
        kept = rows != ABSENT
        kept[1:] &= ids[1:] != ids[:-1]
        return cls(ids[kept], rows[kept])

    def find(self, ids: torch.Tensor) -> torch.Tensor:
        if not len(self.ids):
            return torch.full_like(ids, ABSENT)
        at = torch.searchsorted(self.ids[:-1], ids)
        return self.rows[at].where(self.ids[at] == ids, ABSENT)

    def changes_from(self, old: Self) -> tuple[torch.Tensor, "IdMap"]:
        """Returns the ids to evict, and the ids to admit with their rows."""
        moved = old.find(self.ids) != self.rows
        return old.ids[self.find(old.ids) == ABSENT], IdMap(self.ids[moved], self.rows[moved])
