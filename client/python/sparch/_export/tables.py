"""Reads a table from a source, and converts its rows for the folder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sparch._export import formats
from sparch._export.rules import MAX_COLUMNS
from sparch._export.sources import Source
from sparch._export.state import PARTS, RowReader, StateFinder, state_bytes
from sparch._protos import enum_of
from sparch.errors import ExportError

CHUNK_VALUES = 1 << 19


@dataclass
class Sample:
    """Holds the bytes of some rows of a table, as the source has them and as they are exported."""

    rows: list[int]
    source: torch.Tensor
    exported: torch.Tensor


class TableExport:
    def __init__(
        self, config: Any, source: Source, quantize: str | None, states: StateFinder | None
    ) -> None:
        """`config.tensor` is a key of `source`. A float tensor is converted to `config.format`.

        With `states`, the rows keep their optimizer state.
        """
        self.config, self.source, self.key = config, source, config.tensor
        self.name: str = config.name
        spec = source.spec(self.key)
        if len(spec.shape) != 2 or 0 in spec.shape:
            raise self.error(f"{self.key} has the shape {spec.shape}")
        self.rows, width = spec.shape
        stated = enum_of(config, "format") if config.format else None
        self.dim: int = config.dim if config.HasField("dim") else width
        if not 0 < self.dim <= MAX_COLUMNS:
            raise self.error(f"dim {self.dim} is not from 1 to {MAX_COLUMNS}")
        self.split = f"{self.key}_qscale" in source.names

        own = {dtype: name for name, dtype in formats.FLOATS.items()}
        if spec.dtype == torch.uint8 and stated and config.dim:
            self.source_format = stated
        elif spec.dtype in own:
            self.source_format = own[spec.dtype]
        else:
            why = 'expected floats, or uint8 with "format" and "dim"'
            raise self.error(f"{self.key} is {spec.dtype}; {why}")
        self.source_bytes = formats.row_bytes(self.source_format, self.dim)
        stored = width * spec.dtype.itemsize + formats.HEADER_BYTES * self.split
        if stored < self.source_bytes:
            raise self.error(f"dim {self.dim} in {self.source_format} does not fit {stored} bytes")
        self.format = quantize or stated or self.source_format
        if self.format != self.source_format and self.source_format not in formats.FLOATS:
            raise self.error(f"it is {self.source_format} already; quantise the float model")
        self.row_bytes = formats.row_bytes(self.format, self.dim)
        self.chunk_rows = max(CHUNK_VALUES // self.dim, 1)

        # State is either in the source's own rows, from this byte on, or in tensors of its own.
        self.source_offset: int = config.state_offset
        self.state_tensors: list[tuple[Source, str]] = []
        if self.source_offset and not self.source_bytes <= self.source_offset <= stored:
            raise self.error(
                f"state_offset {self.source_offset} is not between the weights' "
                f'{self.source_bytes} bytes and the row\'s {stored}; is "dim" right?'
            )
        self.state_bytes = 0 if states is None else self.find_state(states, stored)
        self.state_offset = formats.state_offset(self.format, self.dim) if self.state_bytes else 0
        self.stride = self.state_offset + self.state_bytes or self.row_bytes

    def find_state(self, states: StateFinder, stored: int) -> int:
        """Locates the optimizer state, and returns its size in bytes per row."""
        optimizer = enum_of(self.config, "optimizer")
        if not self.source_offset:
            keys = states.find(self.name, self.key, optimizer, self.rows, self.dim)
            self.state_tensors = [(states.source, key) for key in keys]
            return state_bytes(optimizer, self.dim)
        room = (stored - self.source_offset) // 4 * 4
        # An unknown optimizer may use all the rest of the row.
        size = state_bytes(optimizer, self.dim) if optimizer in PARTS else max(room, 4)
        if size > room:
            raise self.error(
                f"{size} bytes of {optimizer} state from byte {self.source_offset} "
                f"do not fit rows of {stored} bytes"
            )
        return size

    def error(self, why: str) -> ExportError:
        return ExportError(f"table {self.name!r}: {why}")

    def source_chunks(self) -> Iterator[torch.Tensor]:
        """Yields the rows as bytes, with any scale and bias in front."""
        header = [self.source.read(self.key + end) for end in ("_qscale", "_qbias") if self.split]
        first = 0
        for chunk in self.source.chunks(self.key, self.chunk_rows):
            rows = slice(first, first := first + len(chunk))
            parts = [*(part[rows] for part in header), chunk]
            as_bytes = [part.reshape(-1).view(torch.uint8).view(len(chunk), -1) for part in parts]
            yield torch.cat(as_bytes, 1)

    def convert(self, chunk: torch.Tensor, numbers: Sequence[int]) -> torch.Tensor:
        """Converts rows to the exported format. Errors name a row by its entry in `numbers`."""
        good = torch.ones(len(chunk), dtype=torch.bool)
        if self.format != self.source_format:
            values, _ = formats.decode(chunk, self.source_format, self.dim)
            chunk = formats.encode(values, self.format)
            good = values.isfinite().all(1)
            if self.format in formats.FLOATS:
                good &= chunk.view(formats.FLOATS[self.format]).isfinite().all(1)
        if self.format in formats.SCALED:
            good &= formats.scale_and_bias(chunk).isfinite().all(1)
        if not good.all():
            row = numbers[int(good.int().argmin())]
            raise self.error(f"row {row} is not finite, or too large for {self.format}")
        return chunk

    def chunks(self, sample: Sample) -> Iterator[torch.Tensor]:
        """Yields the exported rows as bytes, and copies those in `sample.rows` into `sample`."""
        wanted, first = torch.tensor(sample.rows, dtype=torch.int64), 0
        states = [
            RowReader(chunk.float() for chunk in held.chunks(key, self.chunk_rows))
            for held, key in self.state_tensors
        ]
        for whole in self.source_chunks():
            source = whole[:, : self.source_bytes]
            exported = self.convert(source, range(first, first + len(source)))
            inside = (wanted >= first) & (wanted < first + len(source))
            sample.source[inside] = source[wanted[inside] - first]
            sample.exported[inside] = exported[wanted[inside] - first]
            first += len(source)
            if self.state_bytes:
                padding = exported.new_zeros(len(source), self.state_offset - self.row_bytes)
                parts = [state.take(len(source)) for state in states]
                parts = parts or [whole[:, self.source_offset :][:, : self.state_bytes]]
                exported = torch.cat([exported, padding, *parts], 1)
            yield exported

    def blank_sample(self, rows: list[int]) -> Sample:
        widths = (self.source_bytes, self.row_bytes)
        return Sample(rows, *(torch.zeros(len(rows), width, dtype=torch.uint8) for width in widths))
