"""Opens the model folder that an update is for, and checks that a source's tensors fit it."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from sparch._export import formats
from sparch._export.config import FACTORED_GROUPS, uses_of
from sparch._export.id_maps import ABSENT, IdMap
from sparch._export.rules import read_config
from sparch._export.sources import COMPILED, Safetensors, Source, find_prefix, open_checkpoint
from sparch._export.state import PARTS, state_bytes
from sparch._export.tables import TableExport
from sparch._protos import enum_of
from sparch.errors import ExportError


def source_of(entry: Any) -> str:
    """Returns a tensor's key in a state_dict. A hand-written folder may use it as the name."""
    return str(entry.source or entry.tensor or getattr(entry, "name", ""))


def tensors_of(table: Any) -> list[Any]:
    return [table, *([table.id_map.ids, table.id_map.rows] if table.HasField("id_map") else [])]


def file_of(folder: Path, entry: Any) -> Source:
    return open_checkpoint(folder / (entry.file or "tables.safetensors"))


class MutableTable:
    def __init__(self, folder: Path, config: Any, lookups: list[Any]) -> None:
        self.folder, self.config, self.lookups = folder, config, lookups
        self.name: str = config.name
        self.mapped: bool = config.HasField("id_map")
        file, key = file_of(folder, config), config.tensor or config.name
        if key not in file.names:
            raise self.error(f"{folder} has no tensor {key}")
        own = TableExport(self.config_for(key), file, None, None)
        self.rows, self.dim, self.format = own.rows, own.dim, own.format

    def error(self, why: str) -> ExportError:
        return ExportError(f"table {self.name!r}: {why}")

    def config_for(self, key: str) -> Any:
        config = copy.deepcopy(self.config)
        config.tensor, config.state_offset = key, 0
        return config

    def reader(self, source: Source, prefix: str) -> TableExport:
        """Returns a reader of the table's rows in `source`, which converts them as export does."""
        config = self.config_for(prefix + source_of(self.config))
        config.format, config.dim = self.format, self.dim
        return TableExport(config, source, None, None)

    def checked_reader(self, source: Source, prefix: str, with_state: bool) -> TableExport:
        """With `with_state`, rows may end in their optimizer's state, as FBGEMM lays that out."""
        reader = self.reader(source, prefix)
        spec, optimizer = source.spec(reader.key), enum_of(self.config, "optimizer")
        sizes = [reader.source_bytes]
        if not spec.dtype.is_floating_point:
            sizes.append(-(-sizes[0] // 16) * 16)
        if with_state and PARTS.get(optimizer):
            end = formats.state_offset(reader.source_format, self.dim)
            end += state_bytes(optimizer, self.dim)
            sizes += [-(-end // unit) * unit for unit in (4, 4 * spec.dtype.itemsize)]
        size = spec.shape[1] * spec.dtype.itemsize + formats.HEADER_BYTES * reader.split
        if reader.rows != self.rows or size not in sizes:
            raise self.error(
                f"it is {self.rows} x {self.dim} in {self.format}, "
                f"but {reader.key} is {spec.shape} in {spec.dtype}"
            )
        return reader

    def id_map(self, source: Source, prefix: str) -> IdMap:
        ids, rows = (source.read(prefix + source_of(v)) for v in tensors_of(self.config)[1:])
        floats = ids.is_floating_point() or rows.is_floating_point()
        outside = (rows < 0) | (rows >= self.rows)
        if ids.ndim != 1 or ids.shape != rows.shape or floats or outside.any():
            raise self.error(f"its id map does not give each id one of its {self.rows} rows")
        return IdMap.of([(ids, rows)])

    def served_id_map(self, updates: list[Path]) -> IdMap:
        """Returns the folder's id map, with its published `updates` applied."""
        ids, rows = (file_of(self.folder, v).read(v.tensor) for v in tensors_of(self.config)[1:])
        layers = [(ids, rows)]
        evict, admit = f"{self.name}.evict_ids", f"{self.name}.admit_ids"
        for path in updates:
            update = open_checkpoint(path)
            if evict in update.names:
                evicted = update.read(evict)
                layers.append((evicted, torch.full_like(evicted, ABSENT)))
            if admit in update.names:
                layers.append((update.read(admit), update.read(f"{self.name}.admit_rows")))
        return IdMap.of(layers[::-1])


def published(folder: Path) -> list[Path]:
    """Returns the paths of the folder's updates, in order, after checking their headers."""
    found = {p for p in folder.glob("updates/[1-9]*.safetensors") if p.stem.isdecimal()}
    paths = [folder / f"updates/{number + 1}.safetensors" for number in range(len(found))]
    for path in paths:
        if path not in found:
            raise ExportError(f"{path} is missing, so no later update can be published")
        try:
            with Safetensors.open(path):
                pass
        except (OSError, SafetensorError) as error:
            raise ExportError(
                f"{path} is damaged, so no later update can be published: {error}"
            ) from None
    return paths


class BaseModel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config, self.fingerprint = read_config(folder / "model.pbtxt")
        self.lookups = [use.lookup for use in uses_of(self.config)]
        self.tables = {
            t.name: MutableTable(folder, t, [x for x in self.lookups if x.table == t.name])
            for t in self.config.tables
            if t.mutable
        }
        if not self.tables:
            raise ExportError(f"{folder} has no mutable table; export it with mutable=")
        self.updates = published(folder)

    def names_compiled_modules(self) -> bool:
        return any(COMPILED in source_of(table) for table in self.config.tables)

    def prefix_in(self, source: Source, given: str | None) -> str:
        entries = [entry for table in self.tables.values() for entry in tensors_of(table.config)]
        return find_prefix(source, [[source_of(entry)] for entry in entries], given)

    def fixed_tensors(self) -> list[str]:
        """Returns the state_dict keys of the tensors that no update can change."""
        entries = [entry for t in self.config.tables if not t.mutable for entry in tensors_of(t)]
        entries += [x.position_weights for x in self.lookups if x.HasField("position_weights")]
        return list(dict.fromkeys(map(source_of, entries)))

    def read_head(self, path: Path) -> bytes:
        """Reads a new head from an ONNX file or from a model folder."""
        if not self.config.HasField("head"):
            raise ExportError(f"{self.folder} has no head to replace")
        config = read_config(path / "model.pbtxt")[0] if path.is_dir() else None
        if config is not None and not config.HasField("head"):
            raise ExportError(f"{path} has no head; export it with example_inputs=")
        file = path if config is None else path / config.head.file
        try:
            head = file.read_bytes()
        except OSError as error:
            raise ExportError(f"cannot read the head: {error}") from None
        if not head:
            raise ExportError(f"the head {file} is empty")
        own = {group.name: [*group.keys] for group in self.config.groups}
        fitted: list[str] = []
        if FACTORED_GROUPS.encode() in head:
            # ONNX is needed only for this.
            from sparch._export.head.inputs import fit_to_groups

            head, fitted = fit_to_groups(head, own)
        if config is not None:
            # The exporter numbers the groups that a head reads, so a name alone proves nothing.
            for group in config.groups:
                if group.name not in fitted and own.get(group.name, group.keys) != group.keys:
                    raise ExportError(f"group {group.name!r} has other keys in {path}")
            # An alias changes nothing for the head, and a folder of format version 1 has none.
            derived = [[f for f in c.features if f.length] for c in (config, self.config)]
            if derived[0] != derived[1] or config.id_graph != self.config.id_graph:
                raise ExportError(f"{path} computes its ids differently, so it needs a new version")
        return head
