"""Gives a head the inputs that a server has for it: groups, and rows for each request."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx
from onnx import helper

from sparch._export.config import FACTORED_GROUPS
from sparch._export.head import graph
from sparch._export.head.graph import MAPPING
from sparch._export.head.layout import CANDIDATES, REQUESTS


@dataclass
class HeadInputs:
    rows: dict[str, str]  # What each input has a row for.
    users: set[str]  # These are request-only.
    items: set[str]  # These come from the catalog or its key alone.
    pooled: set[str]
    sequences: set[str]
    groups: dict[tuple[str, ...], str] = field(default_factory=dict)

    def group(self, keys: list[str]) -> str:
        name = self.groups.setdefault(tuple(keys), f"head.{len(self.groups)}")
        self.rows[name] = self.rows[keys[0]]
        for side in self.users, self.items:
            if side.issuperset(keys):
                side.add(name)
        return name

    def join_groups(self, head: Any) -> None:
        """Makes a graph take a group wherever it concatenates pooled inputs."""
        graph.fuse_concatenations(head, self.pooled, self.group)
        graph.drop_unused_inputs(head, keep=[])

    def connect(self, head: Any) -> dict[str, str]:
        """Edits a graph, and returns what each of its inputs then has a row for."""
        rows, inputs = dict(self.rows), graph.input_names(head)
        # The server repeats all other request-only inputs, unless the graph takes the mapping.
        has_history = any(name in self.sequences and name in self.users for name in inputs)
        if has_history or MAPPING in (*rows, *inputs):
            users = {name for name in self.users if rows.get(name) == CANDIDATES}
            graph.repeat_inputs(head, [name for name in inputs if name in users])
            rows |= dict.fromkeys(users, REQUESTS) | {MAPPING: CANDIDATES}
        take_counts(head, rows)
        return rows


def take_counts(head: Any, rows: Mapping[str, str]) -> None:
    """Makes a graph read the numbers of rows from its own inputs."""
    graph.take_counts_from(head, {rows[n]: n for n in graph.input_names(head) if n in rows})


def item_features(config: Any, supplied: Collection[str], id_graph: Any) -> set[str]:
    """Returns the features, derived and dense ones too, that follow from the `supplied` names."""
    found = {*supplied, *(f.name for f in config.features if f.alias and f.alias in supplied)}
    derived = [feature for feature in config.features if feature.HasField("ids")]
    found -= {feature.name for feature in derived}
    # A server runs the id graph whole, so each of its outputs needs all of its inputs.
    matrices = {*found, *(f"{name}.ids" for name in found)}
    computable = id_graph is not None and matrices.issuperset(graph.input_names(id_graph.graph))
    return found | {
        feature.name
        for feature in derived
        if all(
            computable if source.graph_output else source.feature in found
            for source in (feature.ids, *([feature.weights] if feature.HasField("weights") else []))
        )
    }


def fit_to_groups(head: bytes, groups: Mapping[str, list[str]]) -> tuple[bytes, list[str]]:
    """Fits a factored head or an item graph to a model with these groups.

    The graph then joins the keys of any other groups itself. This also returns the names of the
    groups that factoring added, to either graph.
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
