"""Finds the rows that may have changed, from the ids that a module was trained on."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from sparch._export.config import per_name
from sparch._export.id_maps import ABSENT, IdMap, fallback_row
from sparch._export.mutable import MutableModel, MutableTable
from sparch._features import integers, is_torchrec
from sparch._protos import enum_of
from sparch.errors import ExportError


def distinct(parts: Iterable[Any]) -> torch.Tensor:
    tensors = [torch.tensor(integers(part).flatten(), dtype=torch.int64) for part in parts]
    ids: torch.Tensor = torch.unique(torch.cat([torch.zeros(0, dtype=torch.int64), *tensors]))
    return ids


def ids_by_table(base: MutableModel, ids: Any) -> dict[str, torch.Tensor]:
    """Returns the ids of each mutable table that was trained, even if all its bags were empty."""
    parts: dict[str, list[Any]] = {}
    if isinstance(ids, Mapping):
        per_name("ids, by mutable table", ids, base.tables)
        parts = {name: [list(v) if isinstance(v, set) else v] for name, v in ids.items()}
    else:
        for batch in ids if isinstance(ids, Iterable) and not is_torchrec(ids) else [ids]:
            if not is_torchrec(batch):
                raise ExportError("ids must be a dict by table, or one or more KeyedJaggedTensors")
            features = batch.to_dict()
            for lookup in base.lookups:
                if lookup.table in base.tables and lookup.feature in features:
                    parts.setdefault(lookup.table, []).append(features[lookup.feature].values())
    try:
        return {name: distinct(each) for name, each in parts.items()}
    except ValueError as error:
        raise ExportError(f"ids: {error}") from None


def touched_rows(table: MutableTable, ids: torch.Tensor, id_map: IdMap | None) -> torch.Tensor:
    """Returns the rows that `ids` read, possibly with duplicates."""

    def stated(field: str) -> torch.Tensor:
        return distinct(getattr(x, field) for x in table.lookups if x.HasField(field))

    # An empty bag reads the default id, which no batch lists.
    ids = torch.cat([ids, stated("default_id")])
    in_range = (ids >= 0) & (ids < table.rows)
    rows = ids.where(in_range, ABSENT) if id_map is None else id_map.find(ids)
    others = ids[(rows == ABSENT) & ~torch.isin(ids, stated("padding_id"))]
    rule = enum_of(table.config, "out_of_range")
    if table.config.id_map.HasField("unknown_row"):
        # Even an id that has a row now may have been trained before it got one.
        fallback = torch.full_like(ids[:1], table.config.id_map.unknown_row)
    elif table.config.id_map.HasField("buckets"):
        fallback = distinct([[fallback_row(table.config.id_map.buckets, i) for i in ids.tolist()]])
    elif table.config.id_map.drop_unknown:
        fallback = others[:0]
    elif rule == "MODULO":
        fallback = others % table.rows
    elif rule == "ROW_ZERO":
        fallback = torch.zeros_like(others[others != -1])
    elif rule == "REJECT" and len(others):
        raise table.error(f"id {int(others[0])} is out of range for its {table.rows} rows")
    else:
        fallback = others[:0]
    return torch.cat([rows[rows != ABSENT], fallback])
