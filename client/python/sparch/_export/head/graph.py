"""Edits the ONNX graph that PyTorch writes."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

MAPPING = "candidate_to_request"


def graphs_in(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [*attribute.graphs, *([attribute.g] if attribute.HasField("g") else [])]:
                yield from graphs_in(inner)


def rename(graph: Any, public: Mapping[str, str]) -> None:
    """Gives inputs and outputs their `public` names. Other values get a prefix, so none clashes."""

    def new(name: str) -> str:
        return name and public.get(name, f"/{name}")

    for each in graphs_in(graph):
        for value in (*each.input, *each.output, *each.initializer, *each.value_info):
            value.name = new(value.name)
        for node in each.node:
            node.input[:], node.output[:] = [*map(new, node.input)], [*map(new, node.output)]
            # These fields hold the paths of the model's source files.
            node.ClearField("metadata_props")
            node.ClearField("doc_string")


def fuse_concatenations(
    graph: Any, pooled: Collection[str], name_group: Callable[[list[str]], str]
) -> None:
    """Replaces each concatenation of neighbouring `pooled` inputs with one input, a group."""
    inputs = {value.name: value for value in graph.input}
    for node in graph.node:
        if node.op_type != "Concat" or node.attribute[0].i not in (1, -1):
            continue
        joined = []
        for is_pooled, run in itertools.groupby(node.input, lambda name: name in pooled):
            names = list(run)
            if not is_pooled or len(names) == 1:
                joined += names
                continue
            joined.append(group := name_group(names))
            if group not in inputs:
                inputs[group] = value = graph.input.add()
                value.CopyFrom(inputs[names[0]])
                value.name = group
                widths = (inputs[name].type.tensor_type.shape.dim[1].dim_value for name in names)
                value.type.tensor_type.shape.dim[1].dim_value = sum(widths)
        node.input[:] = joined
        if len(joined) == 1:
            node.op_type = "Identity"
            node.ClearField("attribute")


def drop_unused_inputs(graph: Any, keep: Collection[str]) -> None:
    used = {name for each in graphs_in(graph) for node in each.node for name in node.input}
    for value in list(graph.input):
        if value.name not in used and value.name not in keep:
            graph.input.remove(value)
