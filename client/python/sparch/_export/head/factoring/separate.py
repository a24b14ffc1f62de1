"""Rewrites a head so that as much of it as possible depends on the request or on the item alone.

Every value keeps its row for each candidate here. Later steps move each side's part elsewhere.
"""

from typing import Any

import numpy as np

from sparch._export.head.factoring import blocks
from sparch._export.head.factoring.builder import Builder, Side
from sparch._export.head.factoring.crosses import Crosses
from sparch._export.head.factoring.elements import Elements, is_run, union
from sparch._export.head.factoring.linear import LinearLayers, layer_of
from sparch._export.head.layout import Node


def separate_sides(builder: Builder) -> None:
    elements = Elements(builder)
    crosses = Crosses(elements)
    layers = LinearLayers(elements, crosses.scaled)
    for node in builder.nodes():
        if any(isinstance(builder.known[n], Node) for n in (*node.input, *node.output) if n):
            continue
        if elements.follow(node):
            for output in node.output:
                shorten_move(elements, node, output)
        elif builder.side(*node.input) == Side.MIXED and builder.per_candidate(*node.output):
            node = blocks.broadcast_operands(elements, node)
            layer = layer_of(elements, node)
            if layer is not None and layers.split(layer, node):
                continue
            if layers.activate_before_reshape(node) or crosses.follow(node):
                continue
            if blocks.split_sum(elements, node):
                continue
            if not blocks.sum_as_product(elements, node):
                blocks.split_into_blocks(elements, node)
            if layer is not None and node.output[0] not in elements.numbers:
                crosses.note_layer(layer, node.output[0])


def shorten_move(elements: Elements, node: Any, output: str) -> None:
    """Builds a moved value from its sources, if it has one side's alone or is a join of inputs."""
    builder, numbers = elements.builder, elements.of(output)
    if builder.side(output) == Side.MIXED and union(elements.sides(numbers)) != Side.MIXED:
        elements.rebuild(output, numbers)
    elif node.op_type == "Concat":
        flat = numbers.ravel()
        sources = elements.source_of(flat)
        runs = np.split(flat, np.flatnonzero(np.diff(sources)) + 1)
        names = [
            elements.sources[source]
            for source in elements.source_of(np.array([r[0] for r in runs]))
        ]
        if all(
            name in builder.ports and is_run(run) and run.size == elements.of(name).size
            for name, run in zip(names, runs, strict=True)
        ):
            elements.rebuild(output, numbers)
