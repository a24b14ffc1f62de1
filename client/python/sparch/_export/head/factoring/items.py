"""Cuts the item graph out of a head, where keeping its outputs for each item saves the most."""

import collections
import math
from collections.abc import Collection, Hashable
from typing import Any

from onnx import TensorProto

from sparch._export.head import graph, sizes
from sparch._export.head.factoring import cost
from sparch._export.head.factoring.builder import Builder, Side
from sparch._export.head.features import unique
from sparch._export.head.layout import CANDIDATES, Rows, Value

ITEM_GRAPH, HEAD = ("item graph",), ("head",)
# Memory for each item is dear, so saving a few passes over a value must not make up for its width.
PASS_DISCOUNT = 4
Capacities = dict[Hashable, dict[Hashable, float]]


def minimum_cut(capacities: Capacities, source: Hashable, sink: Hashable) -> set[Hashable]:
    """Returns the source's side of the cheapest cut, the smallest if several cost the same.

    This is the algorithm of Edmonds and Karp. It uses up the capacities.
    """
    while True:
        before: dict[Hashable, Hashable] = {source: source}
        queue = collections.deque([source])
        while queue and sink not in before:
            start = queue.popleft()
            reached = [end for end, left in capacities[start].items() if left and end not in before]
            before |= dict.fromkeys(reached, start)
            queue.extend(reached)
        if sink not in before:
            return {*before}
        path, end = [], sink
        while end != source:
            path.append((before[end], end))
            end = before[end]
        flow = min(capacities[start][end] for start, end in path)
        for start, end in path:
            capacities[start][end] -= flow
            capacities[end][start] += flow


def values_to_keep(builder: Builder) -> list[str]:
    """Chooses the item graph's outputs, so that the head's work plus what it fetches is least.

    A node is a vertex, by its position, and so is a value, by its name. A value is on the head's
    side of the cut if the head has it.
    """
    known, originals, nodes = builder.known, dict[str, str](), []
    for node in builder.nodes():
        # A reshape is free, so either graph may do it.
        inputs = [originals.get(name, name) for name in node.input]
        if cost.is_alias(node, known) and builder.per_candidate(inputs[0]):
            originals[node.output[0]] = inputs[0]
        else:
            nodes.append((node, inputs))
    outputs = [originals.get(name, name) for name in builder.outputs]
    capacities: Capacities = collections.defaultdict(lambda: collections.defaultdict(float))
    vertices = [
        position if builder.side(*inputs) == Side.ITEM else HEAD
        for position, (_, inputs) in enumerate(nodes)
    ]
    makers: dict[str, Hashable] = {}
    for name in builder.ports:
        if builder.side(name) == Side.ITEM:
            makers[name] = ITEM_GRAPH
            capacities[ITEM_GRAPH][name] = cost.FETCH * sizes.volume(known[name].shape)
    for vertex, (node, inputs) in zip(vertices, nodes, strict=True):
        for name in filter(makers.__contains__, inputs):
            capacities[name][vertex] = math.inf
            if vertex != HEAD:
                capacities[vertex][makers[name]] = math.inf
        if vertex == HEAD:
            continue
        discount = 1 if node.op_type in cost.PRODUCTS else PASS_DISCOUNT
        capacities[ITEM_GRAPH][vertex] = cost.of_node(node, known) // discount
        for name in filter(None, node.output):
            makers[name], keepable = vertex, builder.per_candidate(name)
            fetch = cost.FETCH * sizes.volume(known[name].shape) if keepable else math.inf
            capacities[vertex][name] = fetch
    for name in filter(makers.__contains__, outputs):
        capacities[name][HEAD] = math.inf

    moved = minimum_cut(capacities, ITEM_GRAPH, HEAD) - {ITEM_GRAPH}
    pairs = zip(vertices, nodes, strict=True)
    used = [name for vertex, (_, inputs) in pairs if vertex not in moved for name in inputs]
    return [name for name in dict.fromkeys([*used, *outputs]) if makers.get(name) in moved]


def cut_item_graph(
    builder: Builder, values: list[str], taken: Collection[str]
) -> tuple[Any, dict[str, str]]:
    """Returns the item graph, and the head's new inputs, each with the output that it takes."""
    names = [unique(f"item.{number}", taken) for number in range(len(values))]
    matrices = dict(zip(names, map(builder.matrix, values), strict=True))
    item_graph, inputs = builder.extract(matrices, TensorProto.FLOAT), {}
    graph.drop_final_copies(item_graph.graph)
    for port, value in zip(item_graph.graph.output, values, strict=True):
        width = sizes.volume(builder.shape(value))
        port.type.tensor_type.shape.dim.add()
        port.type.tensor_type.shape.dim.add(dim_value=width)
        kept = builder.add_port(Value(TensorProto.FLOAT, (Rows(CANDIDATES), width)), Side.ITEM)
        builder.replace(value, builder.laid_out(kept, value))
        inputs[kept] = port.name
    return item_graph, inputs
