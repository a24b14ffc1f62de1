"""Makes and checks the config of a folder that is yet to be written."""

import math
import numbers
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sparch._export.modules import Found, Lookup, Table
from sparch._protos import enum_of, message
from sparch._requests import names as listed
from sparch.errors import ExportError

MAX_LENGTH = 2**24


@dataclass(frozen=True)
class Use:
    """A lookup of a config."""

    lookup: Any
    key: str
    request_only: bool
    collection: str

    @property
    def sequence(self) -> bool:
        return enum_of(self.lookup, "pooling") == "NONE"


def uses_of(config: Any) -> list[Use]:
    uses = []
    for collection in config.collections:
        fed: dict[str, set[str]] = {}
        for lookup in collection.lookups:
            fed.setdefault(lookup.feature, set()).add(lookup.table)
        keys = set()
        for lookup in collection.lookups:
            several = len(fed[lookup.feature]) > 1
            key = lookup.key or (f"{lookup.feature}@{lookup.table}" if several else lookup.feature)
            if key in keys:
                raise ExportError(f"collection {collection.name!r} has the key {key!r} twice")
            keys.add(key)
            uses.append(Use(lookup, key, collection.request_only, collection.name))
    return uses


def uses_by_key(config: Any, uses: list[Use]) -> dict[str, list[int]]:
    """The positions in `uses` that the duplicate-key rule leaves to each key."""
    keys: dict[str, list[int]] = {}
    for index, use in enumerate(uses):
        keys.setdefault(use.key, []).append(index)
    kept = {"CONCAT": slice(None), "FIRST": slice(1), "LAST": slice(-1, None)}
    return {key: all_[kept[enum_of(config, "duplicate_keys")]] for key, all_ in keys.items()}


def is_name(text: str) -> bool:
    return text.isprintable() and 0 < len(text.encode()) <= 1024


def check_lookup(use: Use, tables: Collection[str], sides: dict[str, bool]) -> None:
    lookup, positions = use.lookup, use.lookup.HasField("position_weights")
    faults = {
        f"unknown table {lookup.table!r}": lookup.table not in tables,
        "it is both request-only and per-candidate": sides.setdefault(
            lookup.feature, use.request_only
        )
        != use.request_only,
        "a sequence cannot be weighted": use.sequence and (lookup.weighted or positions),
        "it cannot have both weights and position weights": lookup.weighted and positions,
        "padded needs a sequence with a max_length": lookup.padded
        and not (use.sequence and lookup.max_length),
        f"max_length is over the limit of {MAX_LENGTH}": lookup.max_length > MAX_LENGTH,
        "it and its key need printable names of 1 to 1,024 bytes": not (
            is_name(lookup.feature) and is_name(use.key)
        ),
        "keep needs a max_length": lookup.keep and not lookup.max_length,
        "mean_length must be finite and not negative": not 0 <= lookup.mean_length < math.inf,
    }
    for fault, found in faults.items():
        if found:
            raise ExportError(f"feature {lookup.feature!r}: {fault}")


def check_table(table: Any) -> None:
    if table.HasField("store"):
        raise ExportError(
            f'table {table.name!r}: remove "store", and run `sparch import` on the new folder'
        )
    places = {enum_of(part, "placement") for part in [table, *table.shards]}
    if table.mutable and places & {"SSD", "REDIS"}:
        raise ExportError(f"table {table.name!r}: a mutable table cannot be on SSD or in Redis")


def check(config: Any) -> None:
    """The mistakes that a server would refuse, found before any table is read."""
    if config.format_version != 1:
        raise ExportError('the config needs "format_version: 1"')
    for kind in ("tables", "collections", "groups"):
        names = [entry.name for entry in getattr(config, kind)]
        if len(set(names)) < len(names) or not all(map(is_name, names)):
            raise ExportError(f"{kind} need distinct, printable names, not {names}")
    for table in config.tables:
        check_table(table)
    uses, tables = uses_of(config), {table.name for table in config.tables}
    if not uses:
        raise ExportError("the config has no lookups")
    sides: dict[str, bool] = {}
    for use in uses:
        check_lookup(use, tables, sides)
    keys = uses_by_key(config, uses)
    outputs = {*keys, *(group.name for group in config.groups)}
    for name, members in [
        *((key, [key]) for key in keys),
        *((g.name, g.keys) for g in config.groups),
    ]:
        if not members or not set(members) <= set(keys):
            unknown = sorted(set(members) - set(keys))
            raise ExportError(
                f"group {name!r} has no keys, or unknown ones: {unknown}; there are {list(keys)}"
            )
        inside = [uses[index] for key in members for index in keys[key]]
        kinds = {
            u.sequence and (u.request_only, u.lookup.padded and u.lookup.max_length) for u in inside
        }
        if len(kinds) > 1:
            raise ExportError(f"output {name!r} joins a sequence to something of another shape")
        if inside[0].sequence and f"{name}.lengths" in outputs:
            raise ExportError(f"output '{name}.lengths' clashes with the lengths of {name!r}")


def per_name(option: str, value: Any, names: Collection[str]) -> Mapping[str, Any]:
    """An option that is one value for all `names`, or a dict for some of them."""
    if not isinstance(value, Mapping):
        return {} if value is None else dict.fromkeys(names, value)
    if unknown := set(value) - set(names):
        raise ExportError(f"{option}: {sorted(unknown)} are not among {list(names)}")
    return value


def selection(option: str, value: bool | Collection[str], names: Collection[str]) -> list[str]:
    """An option that is True for all `names`, or lists some of them."""
    if isinstance(value, bool):
        return list(names) if value else []
    return list(per_name(option, dict.fromkeys(listed(value)), names))


def choice(option: str, value: Any, allowed: Sequence[str]) -> str:
    if str(value).upper() not in allowed:
        raise ExportError(f"{option} is one of {[name.lower() for name in allowed]}, not {value!r}")
    return str(value).upper()


def distinct_tables(found: Found) -> dict[str, list[Table]]:
    """Tied tables together, by a name that is unique. It renames them to match."""
    tied: dict[tuple[int, int], list[Table]] = {}
    for collection in found.collections:
        for lookup in collection.lookups:
            tied.setdefault(lookup.table.identity, []).append(lookup.table)
    names = [tables[0].name for tables in tied.values()]
    by_name = {}
    for name, tables in zip(names, tied.values(), strict=True):
        unique = name if names.count(name) == 1 else tables[0].key.removesuffix(".weight")
        by_name[unique] = tables
        for table in tables:
            table.name = unique
    return by_name


def table_config(table: Table, out_of_range: Any) -> dict[str, Any]:
    rule = choice("out_of_range", out_of_range, ["REJECT", "SKIP", "ROW_ZERO", "MODULO"])
    config: dict[str, Any] = {"name": table.name, "tensor": table.key, "out_of_range": rule}
    if table.format is not None:
        config |= {"format": table.format, "dim": table.dim}
    if table.id_map is not None:
        config["id_map"] = {
            "ids": {"tensor": f"{table.id_map}._mch_sorted_raw_ids"},
            "rows": {"tensor": f"{table.id_map}._mch_remapped_ids_mapping"},
            "unknown_row": table.rows - 1,
        }
    return config


def lookup_config(lookup: Lookup, options: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    config: dict[str, Any] = {
        "feature": lookup.feature,
        "key": lookup.key,
        "table": lookup.table.name,
        "pooling": lookup.pooling,
        "weighted": lookup.weighted,
        "padding_id": lookup.padding_id,
        "position_weights": lookup.position_weights and {"tensor": lookup.position_weights},
    }
    config |= {
        name: given[lookup.feature] for name, given in options.items() if lookup.feature in given
    }
    if lookup.padding_id not in (None, config["padding_id"]):
        raise ExportError(
            f"padding_id: feature {lookup.feature!r} has its module's own, {lookup.padding_id}"
        )
    if "keep" in config:
        config["keep"] = "KEEP_" + choice("keep", config["keep"], ["FIRST", "LAST"])
    return config


def choose_duplicate_rule(found: Found) -> str:
    keys = [lookup.key for collection in found.collections for lookup in collection.lookups]
    if len(set(keys)) == len(keys) or not found.regroups:
        return "CONCAT"
    if found.regroups > 1:
        shared = sorted({key for key in keys if keys.count(key) > 1})
        raise ExportError(
            f"several collections produce {shared}, and there are several KTRegroupAsDicts, "
            "which may each mean another; export the parts one by one, or set duplicate_keys="
        )
    warnings.warn(
        "several collections produce the same key, and KTRegroupAsDict takes it from the last that "
        "it is given; this assumes that is the last in the model. Set duplicate_keys= to be sure.",
        stacklevel=4,
    )
    return "LAST"


def add_placement(
    config: Any, placement: Any, mutable: bool | Collection[str], usual_candidates: int | None
) -> None:
    tables = {table.name: table for table in config.tables}
    for name, place in per_name("placement", placement, tables).items():
        tables[name].placement = choice("placement", place, ["AUTO", "GPU", "RAM", "SSD", "REDIS"])
    for name in selection("mutable", mutable, tables):
        tables[name].mutable = True
    if usual_candidates is not None:
        if not isinstance(usual_candidates, numbers.Integral) or not 0 < usual_candidates < 2**32:
            raise ExportError(f"usual_candidates is a positive integer, not {usual_candidates!r}")
        config.usual_candidates = usual_candidates


def build(
    found: Found,
    tables: Mapping[str, list[Table]],
    request_only: Collection[str],
    groups: Mapping[str, Sequence[str]] | None,
    duplicate_keys: str | None,
    out_of_range: Any,
    lookup_options: Mapping[str, Any],
) -> Any:
    features = dict.fromkeys(lookup.feature for c in found.collections for lookup in c.lookups)
    per_name("request_only", dict.fromkeys(request_only), features)
    options = {name: per_name(name, value, features) for name, value in lookup_options.items()}
    if isinstance(lookup_options["keep"], str) and options["max_length"]:
        options["keep"] = dict.fromkeys(options["max_length"], lookup_options["keep"])
    rules = per_name("out_of_range", out_of_range, tables)

    collections = []
    for collection in found.collections:
        sides = {
            side: [x for x in collection.lookups if (x.feature in request_only) == side]
            for side in (True, False)
        }
        for side, lookups in sides.items():
            suffix = (" (request)" if side else " (candidate)") if all(sides.values()) else ""
            if lookups:
                name = (collection.path or "model") + suffix
                configs = [lookup_config(lookup, options) for lookup in lookups]
                collections.append({"name": name, "request_only": side, "lookups": configs})

    rule = duplicate_keys or choose_duplicate_rule(found)
    named = found.groups if groups is None else groups.items()
    entries = [table_config(tied[0], rules.get(name, "reject")) for name, tied in tables.items()]
    rule = choice("duplicate_keys", rule, ["CONCAT", "FIRST", "LAST"])
    try:
        return message("ModelConfig")(
            format_version=1,
            tables=entries,
            collections=collections,
            groups=[
                {"name": name, "keys": [keys] if isinstance(keys, str) else keys}
                for name, keys in named
            ],
            duplicate_keys=rule,
        )
    except (TypeError, ValueError) as error:
        raise ExportError(f"an id, a length or a name does not fit the config: {error}") from None
