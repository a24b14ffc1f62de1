"""Gathers an update's tensors, and writes its file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from sparch._export import formats
from sparch._export.id_maps import IdMap
from sparch._export.sources import Spec
from sparch._export.tables import TableExport
from sparch._export.update_base import BaseModel
from sparch._export.writer import SafetensorsWriter, staged
from sparch.errors import ExportError

MAX_BYTES = 1 << 30


@dataclass(frozen=True)
class UpdateReport:
    path: Path
    file_bytes: int
    # These three have a count for each table in which it is not zero.
    rows: dict[str, int]
    admitted: dict[str, int]
    evicted: dict[str, int]
    head: bool
    # The keys of tensors that changed, but are not mutable.
    left_out: tuple[str, ...]

    def __str__(self) -> str:
        parts = [f"{sum(self.rows.values()):,} rows"]
        for what, counts in (("admitted", self.admitted), ("evicted", self.evicted)):
            parts += [f"{sum(counts.values()):,} ids {what}"] * bool(counts)
        parts += ["a new head"] * self.head
        lines = [f"wrote {self.path}: {', '.join(parts)}, {self.file_bytes:,} bytes"]
        return "\n".join(lines + [f"  left out {key}, which changed" for key in self.left_out])


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ExportError("the update is over the limit of 1 GiB; export a new version instead")


class UpdateFile:
    def __init__(self, base: BaseModel, path: Path, head: Path | None) -> None:
        # A file in updates/ that `sparch update` has not stamped would block every server.
        if path.parent.resolve() == (base.folder / "updates").resolve():
            raise ExportError(f"write {path.name} elsewhere, and publish it with `sparch update`")
        self.base, self.path, self.size = base, path, 0
        self.chunks: dict[str, list[torch.Tensor]] = {}
        if head is not None:
            self.add("head", torch.frombuffer(bytearray(base.read_head(head)), dtype=torch.uint8))

    def add(self, name: str, chunk: torch.Tensor) -> None:
        self.size += chunk.nbytes
        check_size(self.size)
        if len(chunk):
            self.chunks.setdefault(name, []).append(chunk)

    def add_rows(self, table: TableExport, numbers: torch.Tensor, source: torch.Tensor) -> None:
        """Adds the rows with these `numbers`. `source` is their bytes from `source_chunks`."""
        if not len(numbers):
            return
        rows = table.convert(source[:, : table.source_bytes].contiguous(), numbers.tolist())
        if table.format in formats.FLOATS:
            rows = rows.reshape(-1).view(formats.FLOATS[table.format]).view(len(rows), -1)
            if len(bad := numbers[~rows.isfinite().all(1)]):
                raise table.error(f"row {int(bad[0])} is not finite")
        self.add(f"{table.name}.ids", numbers)
        self.add(f"{table.name}.rows", rows)

    def add_id_map(self, table: str, old: IdMap, new: IdMap) -> torch.Tensor:
        """Returns the rows that have a new id."""
        evicted, admitted = new.changes_from(old)
        self.add(f"{table}.evict_ids", evicted)
        self.add(f"{table}.admit_ids", admitted.ids)
        self.add(f"{table}.admit_rows", admitted.rows)
        return admitted.rows

    def write(self, left_out: Sequence[str] = ()) -> UpdateReport:
        if not self.chunks:
            raise ExportError("nothing changed in any mutable table")
        specs = {
            name: Spec((sum(map(len, chunks)), *chunks[0].shape[1:]), chunks[0].dtype)
            for name, chunks in self.chunks.items()
        }
        with staged(self.path) as staging, staging.open("wb") as file:
            writer = SafetensorsWriter(file, specs, {"sparch.base": self.base.fingerprint})
            check_size(size := writer.start + self.size)
            for name, chunks in self.chunks.items():
                writer.write(name, chunks)
        rows, admitted, evicted = (
            {t: specs[t + end].shape[0] for t in self.base.tables if t + end in specs}
            for end in (".ids", ".admit_ids", ".evict_ids")
        )
        has_head = "head" in specs
        return UpdateReport(self.path, size, rows, admitted, evicted, has_head, tuple(left_out))
