"""Converts and checks the items of a catalog or of an update, and names one that is at fault."""

import bisect
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from sparch._arrow import match_columns, read_bags, read_dense
from sparch._export.item_columns import ModelFeatures, column_error
from sparch._export.item_rules import Column, ItemRules
from sparch._export.item_table import open_items
from sparch._features import Integers, Keyed
from sparch.errors import ExportError, InvalidRequest

T = TypeVar("T")
CONVERSION_ERRORS = ValueError, TypeError, pa.ArrowException


@dataclass(frozen=True)
class ItemBatch:
    keys: Integers
    columns: list[Column]  # These are in the order of the catalog's columns.


def describe_key(key: int) -> str:
    return f"item {key}" if key >= 0 else f"item {key} (unsigned {key % 2**64})"


class Items:
    def __init__(self, items: Any) -> None:
        self.table = open_items(items)
        # These are the table's own names of the columns that are read, by their names in the model.
        self.wanted: dict[str, str] = {}

    def find(self, names: Collection[str]) -> dict[str, str]:
        """Returns the table's column for each of `names` that has one, in the table's order."""
        try:
            found = match_columns(self.table.names, names)
        except InvalidRequest as error:
            raise ExportError(f"catalog: {error}", feature=error.feature) from None
        return dict(sorted(found.items(), key=lambda pair: self.table.names.index(pair[1])))

    def select(self, catalog: Any, features: ModelFeatures) -> None:
        """Finds the key and the columns of a CatalogConfig, with their weights."""
        sparse = [catalog.key, *(column.name for column in catalog.columns if not column.dim)]
        names = [*sparse, *features.names]
        found = self.find([*names, *(f"{name}.weights" for name in names)])
        needed = {catalog.key: False} | {c.name: c.weighted for c in catalog.columns}
        for name, weighted in needed.items():
            alias = features.sent[name].config.alias if name in features.sent else ""
            own = alias if name not in found and alias in found else name
            for end in ("", ".weights") if name in sparse else ("",):
                if own + end in found:
                    self.wanted[name + end] = found[own + end]
                elif weighted or not end:
                    why = f"the items have no such column, only {self.table.names}"
                    raise column_error(name + end, why)

    @property
    def ignored(self) -> tuple[str, ...]:
        return tuple(name for name in self.table.names if name not in self.wanted.values())

    def batches(self, catalog: Any, rules: ItemRules) -> Iterator[ItemBatch]:
        """Reads the selected columns. It finds a repeated key only after the last batch."""
        all_keys, first = [np.zeros(0, np.int64)], 0
        for table in self.table.batches(self.wanted):
            if len(table):
                batch = BatchReader(table, first, catalog, rules).read()
                all_keys.append(batch.keys)
                first += len(table)
                yield batch
        keys = np.concatenate(all_keys)
        all_keys.clear()
        ordered = np.sort(keys)
        if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            one, other = np.flatnonzero(keys == repeated[0])[:2].tolist()
            place = f"{describe_key(int(repeated[0]))}: column {catalog.key!r}"
            why = f"the key is repeated, in rows {one} and {other}"
            raise ExportError(f"catalog: {place}: {why}", feature=catalog.key, bag=other)


class BatchReader:
    def __init__(self, table: Any, first_row: int, catalog: Any, rules: ItemRules) -> None:
        self.table, self.first_row, self.key, self.rules = table, first_row, catalog.key, rules
        self.weighted = {self.key: False} | {c.name: c.weighted for c in catalog.columns}

    def read(self) -> ItemBatch:
        keys, *columns = (
            self.naming_faults([name], functools.partial(self.convert, name))
            for name in self.weighted
        )
        for feature, graph in self.rules.computed:
            names = list(dict.fromkeys(self.rules.column_of[name] for name in graph.ports))
            self.naming_faults(names, functools.partial(self.check_computed, feature, graph, names))
        return ItemBatch(keys.values.astype(np.int64), columns)

    def read_keys(self, table: Any) -> Keyed:
        keys = read_bags(table, self.key, False)
        if len(wrong := keys.lengths[keys.lengths != 1]):
            raise ValueError(f"the key has {wrong[0]} ids" if wrong[0] else "the key is null")
        return keys

    def convert(self, name: str, table: Any) -> Column:
        column: Column
        weighted = self.weighted[name]
        if (dense := self.rules.features.dense.get(name)) is not None:
            defaults = np.broadcast_to(list(dense.default_value) or 0.0, dense.dim or 1)
            column = read_dense(table, name, defaults.tolist())
        else:
            column = self.read_keys(table) if name == self.key else read_bags(table, name, weighted)
        floats = column.weights if isinstance(column, Keyed) else column.values
        if floats is not None and not np.isfinite(floats).all():
            raise ValueError("it has a value that is not finite as a float32")
        self.rules.check(column)
        if isinstance(column, Keyed) and not weighted:
            column.weights = None
        return column

    def check_computed(self, feature: Any, graph: Any, names: list[str], table: Any) -> None:
        self.rules.check_computed(feature, graph, {n: self.convert(n, table) for n in names})

    def naming_faults(self, names: list[str], read: Callable[[Any], T]) -> T:
        """`read` takes whole columns, so this finds the first row at fault by bisection."""

        def fault(last_row: int) -> str:
            try:
                read(self.table.slice(0, last_row + 1))
            except CONVERSION_ERRORS as error:
                return str(error)
            return ""

        try:
            return read(self.table)
        except ExportError:
            raise
        except CONVERSION_ERRORS:
            row = bisect.bisect_left(range(len(self.table)), True, key=lambda r: bool(fault(r)))
        number = self.first_row + row
        try:
            item = describe_key(int(self.read_keys(self.table.slice(row, 1)).values[0]))
        except CONVERSION_ERRORS:
            item = f"the item in row {number}"
        place = f"{item}: column {' and '.join(map(repr, names))}"
        raise ExportError(f"catalog: {place}: {fault(row)}", feature=names[0], bag=number)
