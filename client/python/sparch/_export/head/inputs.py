"""Gives a head the inputs that a server has for it: groups, and rows for each request."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import onnx
from onnx import helper

from sparch._export.config import FACTORED_GROUPS
from sparch._export.head import graph
from sparch._export.head.factor import REQUEST_FORM
from sparch._export.head.graph import MAPPING
from sparch._export.head.layout import CANDIDATES, REQUESTS


class HeadInputs:
    def __init__(
        self,
        rows: Mapping[str, str],
        users: Collection[str],
        pooled: Collection[str],
        sequences: Collection[str],
    ) -> None:
        """`rows` says what each input has a row for. The `users` are request-only."""
        self.rows, self.users = dict(rows), set(users)
        self.pooled, self.sequences = pooled, sequences
        self.groups: dict[tuple[str, ...], str] = {}

    def group(self, keys: list[str]) -> str:
        name = self.groups.setdefault(tuple(keys), f"head.{len(self.groups)}")
        self.rows[name] = self.rows[keys[0]]
        if self.users.issuperset(keys):
            self.users.add(name)
        return name

    def group_of_forms(self, forms: list[str]) -> str:
        return REQUEST_FORM + self.group([form.removeprefix(REQUEST_FORM) for form in forms])

    def connect(self, head: Any) -> dict[str, str]:
        """Edits a graph, and returns what each of its inputs then has a row for."""
        graph.fuse_concatenations(head, self.pooled, self.group)
        graph.fuse_concatenations(
            head, {REQUEST_FORM + n for n in self.pooled}, self.group_of_forms
        )
        graph.drop_unused_inputs(head, keep=[])
        rows, inputs = dict(self.rows), graph.input_names(head)
        # The server repeats all other request-only inputs, unless the graph takes the mapping.
        has_history = any(name in self.sequences and name in self.users for name in inputs)
        if has_history or MAPPING in (*rows, *inputs):
            users = {name for name in self.users if rows.get(name) == CANDIDATES}
            graph.repeat_inputs(head, [name for name in inputs if name in users])
            rows |= dict.fromkeys(users, REQUESTS) | {MAPPING: CANDIDATES}
            for port in list(head.input):
                if REQUEST_FORM + port.name in inputs:
                    head.input.remove(port)
            graph.rename(head, {REQUEST_FORM + name: name for name in users})
        graph.take_counts_from(head, {rows[n]: n for n in graph.input_names(head) if n in rows})
        return rows


def fit_to_groups(head: bytes, groups: Mapping[str, list[str]]) -> tuple[bytes, list[str]]:
    """Fits a factored head to a model with these groups. It joins the keys of any others itself.

    Also returns the names of the groups that factoring added.
    """
    model = onnx.load_model_from_string(head)
    noted = json.loads({entry.key: entry.value for entry in model.metadata_props}[FACTORED_GROUPS])
    ports = {port.name: port for port in model.graph.input}
    for name, keys in noted.items():
        if name not in ports or groups.get(name) == keys:
            continue
        model.graph.input.remove(ports[name])
        graph.prepend(model.graph, [helper.make_node("Concat", keys, [name], axis=1)])
        for key in dict.fromkeys(keys):
            if key not in graph.input_names(model.graph):
                port = helper.make_tensor_value_info(key, onnx.TensorProto.FLOAT, [None, None])
                model.graph.input.append(port)
    return model.SerializeToString(), [*noted]
