"""Id maps as a server holds them, and the difference between two."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

# The row of an id that is not in the map.
ABSENT = -1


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
