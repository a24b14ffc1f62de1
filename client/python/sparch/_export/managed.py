"""Turns the state of TorchRec's managed-collision modules into id maps with a rule for misses."""

import warnings
from typing import Any

import torch

from sparch._export import modules
from sparch._export.sources import Source
from sparch.errors import ExportError

EMPTY_SLOT = -1


def ids_per_bucket(module: Any, buckets: int) -> int:
    return int(-(-module._input_hash_size // buckets))


def add_shards(entry: Any, table: modules.Table, source: Source, prefix: str) -> None:
    """In training, each rank of a sorted id map gives unknown ids the last row of its own shard."""
    key = f"{prefix}{table.id_map}._output_segments_tensor"
    if key not in source.names:
        warnings.warn(
            f"the checkpoint has no {key}, so it does not tell how table {entry.name!r} was "
            "sharded. Unknown ids will read the last row, which is right only for a single shard.",
            stacklevel=5,
        )
        return
    bounds = [bound for bound in source.read(key).tolist() if bound >= 0]
    if len(bounds) > 2:
        entry.id_map.ClearField("unknown_row")
        entry.id_map.buckets.bounds.extend(bounds)
        entry.id_map.buckets.ids_per_bucket = ids_per_bucket(table.id_mapper, len(bounds) - 1)
        entry.id_map.buckets.fallback_rows = 1


def reachable_ids(module: Any, identities: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the ids for which a probe finds a slot, and those slots."""
    bounds = torch.tensor(module._output_segments)
    count, local = len(bounds) - 1, module.input_mapper._inference_dispatch_div_train_world_size
    block = ids_per_bucket(module, count)
    ids, buckets = identities[:, 0], torch.arange(count).repeat_interleave(bounds.diff())
    # An empty slot counts as holding -1, so that id stays among them.
    if local:
        ids = buckets * block + ids if block else ids * count + buckets
    ids = torch.unique(ids)
    buckets = ids // block if block else ids % count
    inside = (buckets >= 0) & (buckets < count)
    ids, buckets = ids[inside], buckets[inside]
    rows, _ = torch.ops.fbgemm.zero_collision_hash(
        input=(ids % block if block else ids // count) if local else ids,
        identities=identities,
        max_probe=module._max_probe,
        circular_probe=True,
        readonly=True,
        local_sizes=bounds.diff()[buckets],
        offsets=bounds[buckets],
        disable_fallback=True,
        _modulo_identity_DPRECATED=False,
        opt_in_prob=module._opt_in_prob,
        num_reserved_slots=module.get_reserved_slots_per_bucket(),
    )
    return ids[rows != EMPTY_SLOT], rows[rows != EMPTY_SLOT]


def add_hashed(entry: Any, module: Any, source: Source) -> dict[str, torch.Tensor]:
    """Returns the id map's two tensors, by the keys that it gives them in `entry`."""
    if entry.mutable:
        raise ExportError(f"table {entry.name!r} has a hashed id map, so it cannot be mutable")
    id_map, key = entry.id_map, entry.id_map.ids.tensor
    ids, rows = reachable_ids(module, source.read(key).long())
    if not len(ids):
        raise ExportError(f"the id map of table {entry.name!r} is empty")
    id_map.ids.tensor, id_map.rows.tensor = f"{key}/ids", f"{key}/rows"
    id_map.ClearField("unknown_row")
    if module._disable_fallback:
        id_map.drop_unknown = True
    else:
        buckets = id_map.buckets
        buckets.bounds.extend(module._output_segments)
        buckets.ids_per_bucket = ids_per_bucket(module, len(buckets.bounds) - 1)
        buckets.hash_local_ids = module.input_mapper._inference_dispatch_div_train_world_size
        buckets.fallback_rows = max(module.get_reserved_slots_per_bucket(), 0)
    return {id_map.ids.tensor: ids, id_map.rows.tensor: rows}


def complete_id_maps(
    config: Any, tables: dict[str, list[modules.Table]], source: Source, prefix: str, live: bool
) -> dict[str, torch.Tensor]:
    """Returns the tensors that `config` then names and `source` lacks."""
    added: dict[str, torch.Tensor] = {}
    for entry in config.tables:
        table = tables[entry.name][0]
        if table.hashed:
            added |= add_hashed(entry, table.id_mapper, source)
        elif table.id_map is not None and not live:
            add_shards(entry, table, source, prefix)
    return added
