"""Runs what depends on the request alone once for each request.

A value with a row per candidate may have a *request form*, which has a row per request, and gives
the value when those rows are repeated.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from sparch._export.head import independence, sizes
from sparch._export.head.factoring.builder import (
    BROADCASTING,
    Builder,
    Side,
    axis_of_rows,
    has_rows,
    volume_before_rows,
)
from sparch._export.head.graph import COUNTS, MAPPING
from sparch._export.head.layout import CANDIDATES, REQUESTS, Rows, Value
from sparch._export.head.padding import INT64_MAX


def repeated_axis(builder: Builder, node: Any) -> int | None:
    """If the node gives each candidate its request's row, returns the axis of those rows."""
    if node.op_type != "Gather":
        return None
    table, numbers = (builder.known[name] for name in node.input)
    if not isinstance(table, Value) or not isinstance(numbers, Value):
        return None
    axis: int = independence.attributes_of(node).get("axis", 0) % len(table.shape)
    is_mapping = numbers.request_numbers and numbers.shape == (Rows(CANDIDATES),)
    return axis if is_mapping and table.shape[axis] == Rows(REQUESTS) else None


class Hoisting:
    def __init__(self, builder: Builder) -> None:
        self.builder, self.known = builder, builder.known
        self.forms: dict[str, str] = {}

    def hoist_all(self, users: Collection[str]) -> dict[str, str]:
        """Takes the request-only inputs. Returns the new inputs, each with the one it replaces."""
        builder, inputs = self.builder, {}
        for name in [*builder.ports]:
            if name in users and has_rows(value := self.known[name]):
                shape = Rows(REQUESTS), *value.shape[1:]
                inputs[form := builder.add_port(replace(value, shape=shape), Side.REQUEST)] = name
                self.use_form(name, form)
        for node in builder.nodes():
            values = [self.known[name] for name in node.output if name]
            # A reshape cannot infer the rows of a value that has no elements.
            if all(has_rows(value) and 0 not in value.shape for value in values):
                self.hoist(node)
        return inputs

    def hoist(self, node: Any) -> None:
        """Runs a node on the requests' rows, if none of its inputs depends on a candidate."""
        if repeated_axis(self.builder, node) is not None:
            self.use_form(node.output[0], node.input[0])
            return
        operands: list[Any] = [*map(self.request_operand, node.input)]
        if None in operands:
            return
        for old, new in zip(node.output, self.builder.add_copy(node, operands), strict=True):
            if old:
                self.use_form(old, new)

    def request_operand(self, name: str) -> str | None:
        """Returns what a node takes in place of a value, if it is run on the requests' rows."""
        value = self.known.get(name)
        if not name or name in self.forms:
            return self.forms.get(name, "")
        if not isinstance(value, Value) or value.rows:
            return None
        if not value.counts_rows:
            return name
        dims = value.items or ()
        if any(isinstance(dim, Rows) and dim.of not in COUNTS for dim in dims):
            return None
        counted = self.builder.sizes(
            [replace(d, of=REQUESTS) if isinstance(d, Rows) else d for d in dims]
        )
        return counted if value.shape else self.builder.add("Squeeze", counted)

    def use_form(self, name: str, form: str) -> None:
        """A repeated constant stays as it is, so that the item's side can use it too."""
        if self.builder.side(name):
            self.builder.replace(name, self.repeat(form, name))
        self.forms[self.builder.resolve(name)] = form

    def repeat(self, form: str, name: str) -> str:
        builder, shape = self.builder, self.builder.shape(name)
        axis = axis_of_rows(self.known[name])
        if shape[axis] == 1:
            return builder.add("Gather", form, MAPPING, axis=axis)
        before = volume_before_rows(self.known[name], shape)
        flat = builder.reshape(form, [before, 1, sizes.volume(shape) // before], 1)
        return builder.reshape(builder.add("Gather", flat, MAPPING, axis=1), shape, axis)


def broadcast_lone_requests(builder: Builder) -> None:
    """Leaves a request's row unrepeated, if it is the only one and each use can broadcast it.

    The proof of independence cannot follow the result, so this must be the last step.
    """
    nodes = [*builder.nodes()]
    repeats = {n.output[0]: n for n in nodes if repeated_axis(builder, n) is not None}
    needed_whole = {*map(builder.resolve, builder.outputs)}
    for node in nodes:
        has_all_rows = any(
            n and n not in repeats and has_rows(builder.known[n]) for n in node.input
        )
        for index, name in enumerate(node.input):
            if name in repeats and not (has_all_rows and broadcasts(builder, node, index)):
                needed_whole.add(name)
    is_lone = builder.add("Equal", COUNTS[REQUESTS], builder.constant([1]))
    end = builder.add("Where", is_lone, builder.constant([1]), builder.constant([INT64_MAX]))
    numbers = builder.add("Slice", MAPPING, builder.constant([0]), end)
    for name in repeats.keys() - needed_whole:
        repeats[name].input[1] = numbers


def broadcasts(builder: Builder, node: Any, index: int) -> bool:
    """Returns whether an operand may have a single row in place of one for each candidate."""
    value = builder.known[node.input[index]]
    if node.op_type == "MatMul":
        return axis_of_rows(value) < len(value.shape) - 2
    return node.op_type in BROADCASTING or (node.op_type, index) == ("Gemm", 2)
