"""A table on its way from a source into the folder."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from sparch._export import formats
from sparch._export.sources import Source
from sparch._protos import enum_of
from sparch.errors import ExportError

CHUNK_VALUES = 1 << 19


@dataclass
class Sample:
    """Some rows of a table, as bytes."""

    rows: list[int]
    source: torch.Tensor
    exported: torch.Tensor


class TableExport:
    def __init__(self, config: Any, source: Source, quantize: str | None) -> None:
        """`config.tensor` is a key of `source`. A format on a float tensor is a target."""
        self.config, self.source, self.key = config, source, config.tensor
        self.name: str = config.name
        spec = source.spec(self.key)
        if len(spec.shape) != 2 or 0 in spec.shape:
            raise self.error(f"{self.key} has the shape {spec.shape}")
        self.rows, width = spec.shape
        stated = enum_of(config, "format") if config.format else None
        self.dim: int = config.dim or width
        self.split = f"{self.key}_qscale" in source.keys()  # noqa: SIM118

        own = {dtype: name for name, dtype in formats.FLOATS.items()}
        if spec.dtype == torch.uint8 and stated and config.dim:
            self.source_format = stated
        elif spec.dtype in own:
            self.source_format = own[spec.dtype]
        else:
            raise self.error(
                f'{self.key} is {spec.dtype}; expected floats, or uint8 with "format" and "dim"'
            )
        self.source_bytes = formats.row_bytes(self.source_format, self.dim)
        stored = width * spec.dtype.itemsize + formats.HEADER_BYTES * self.split
        if stored < self.source_bytes:
            raise self.error(
                f"{self.source_format} rows of dim {self.dim} do not fit {stored} bytes"
            )
        self.format = quantize or stated or self.source_format
        if self.format != self.source_format and self.source_format not in formats.FLOATS:
            raise self.error(
                f"it is {self.source_format} already; quantise the float model instead"
            )
        self.row_bytes = formats.row_bytes(self.format, self.dim)

    def error(self, why: str) -> ExportError:
        return ExportError(f"table {self.name!r}: {why}")

    def source_chunks(self) -> Iterator[torch.Tensor]:
        """Rows as bytes, without padding, and with scale and bias in front."""
        header = [
            self.source.read(f"{self.key}_{part}") for part in ("qscale", "qbias") if self.split
        ]
        first = 0
        for chunk in self.source.chunks(self.key, max(CHUNK_VALUES // self.dim, 1)):
            rows = slice(first, first := first + len(chunk))
            parts = [*(part[rows] for part in header), chunk]
            as_bytes = [part.reshape(-1).view(torch.uint8).view(len(chunk), -1) for part in parts]
            yield torch.cat(as_bytes, 1)[:, : self.source_bytes]

    def convert(self, chunk: torch.Tensor, first_row: int) -> torch.Tensor:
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
            row = first_row + int(good.int().argmin())
            raise self.error(f"row {row} is not finite, or too large for {self.format}")
        return chunk

    def chunks(self, sample: Sample) -> Iterator[torch.Tensor]:
        """The exported rows as bytes. On the way it fills in the bytes of `sample.rows`."""
        wanted, first = torch.tensor(sample.rows, dtype=torch.int64), 0
        for source in self.source_chunks():
            exported = self.convert(source, first)
            inside = (wanted >= first) & (wanted < first + len(source))
            sample.source[inside] = source[wanted[inside] - first]
            sample.exported[inside] = exported[wanted[inside] - first]
            first += len(source)
            yield exported

    def blank_sample(self, rows: list[int]) -> Sample:
        widths = (self.source_bytes, self.row_bytes)
        return Sample(rows, *(torch.zeros(len(rows), width, dtype=torch.uint8) for width in widths))
