"""Takes a head through the steps of factoring, and keeps the result if it pays."""

import copy
import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from onnx import TensorProto

from sparch._export.config import FACTORED_GROUPS
from sparch._export.head import graph, independence
from sparch._export.head.factoring import cost
from sparch._export.head.factoring.builder import Builder
from sparch._export.head.factoring.items import cut_item_graph, values_to_keep
from sparch._export.head.factoring.requests import Hoisting, broadcast_lone_requests
from sparch._export.head.factoring.separate import separate_sides
from sparch._export.head.graph import COUNTS, MAX_GRAPH_BYTES
from sparch._export.head.inputs import HeadInputs, take_counts
from sparch._export.head.layout import CANDIDATES, REQUESTS

# A smaller share of the cost is within the error of its estimate.
LEAST_SAVING = 0.03
# A request is cheap if it costs no more than this many candidates do.
CHEAP_REQUEST = 2


@dataclass(frozen=True)
class Factored:
    head: Any
    item_graph: Any  # This is None if nothing is worth keeping for each item.
    inputs: HeadInputs
    # Both are for each candidate. The second leaves out the item graph.
    multiply_adds: int
    multiply_adds_by_id: int


def factored(
    model: Any, inputs: HeadInputs, plain: cost.Cost, taken: Collection[str]
) -> Factored | None:
    """Returns None if factoring does not pay.

    `model` is the plain head before it is connected to `inputs`, and its rows must be proved
    independent. The item graph's outputs avoid the `taken` names.
    """
    if inputs.items and (found := attempt(model, copy.deepcopy(inputs), plain, taken)):
        return found
    if not inputs.users:
        return None
    without_items = copy.deepcopy(inputs)
    without_items.items.clear()
    return attempt(model, without_items, plain, taken)


def pays(plain: cost.Cost, sent: cost.Cost, by_id: cost.Cost) -> bool:
    """`by_id` is `sent` itself, unless there is an item graph, which must then pay on its own."""
    rival = plain.total if by_id is sent else min(plain.total, sent.total)
    saves = by_id.total < (1 - LEAST_SAVING) * rival
    return saves and sent.total <= (1 + LEAST_SAVING) * plain.total


def cost_of(builder: Builder, rows: str = CANDIDATES) -> cost.Cost:
    inputs = builder.inputs_behind(*builder.outputs)
    return cost.of_graph(builder.nodes(), inputs, builder.known, rows)


def extract(builder: Builder, new_inputs: dict[str, str]) -> Any:
    model = builder.extract({name: name for name in builder.outputs}, TensorProto.FLOAT)
    graph.rename(model.graph, new_inputs)
    return model


def attempt(
    model: Any, inputs: HeadInputs, plain: cost.Cost, taken: Collection[str]
) -> Factored | None:
    """Edits `inputs`. If those have items, it succeeds only with an item graph."""
    plain_groups = {*inputs.groups}
    builder = Builder(model, inputs)
    separate_sides(builder)
    forms = Hoisting(builder).hoist_all(inputs.users)
    inputs.rows |= dict.fromkeys(forms.values(), REQUESTS)
    model = extract(builder, forms)
    embeddings = inputs.pooled | inputs.sequences
    if embeddings.isdisjoint(graph.input_names(model.graph)):
        return None
    inputs.join_groups(model.graph)

    builder = Builder(model, inputs)
    kinds = {builder.rows[name] for name in builder.inputs_behind(*builder.outputs)}
    counted = {rows for rows, name in COUNTS.items() if name in graph.input_names(model.graph)}
    if independence.obstacles(model, builder.known) or not counted <= kinds:
        return None
    sent = by_id = cost_of(builder)
    item_graph, kept = None, dict[str, str]()
    if inputs.items:
        if not (values := values_to_keep(builder)):
            return None
        own = cost.of_graph(builder.behind(values)[0], [], builder.known)
        item_graph, kept = cut_item_graph(builder, values, taken)
        cost.declare(item_graph, own.multiply_adds)
        by_id = cost_of(builder)
        inputs.rows |= dict.fromkeys(kept.values(), CANDIDATES)
        take_counts(item_graph.graph, inputs.rows)
    if not pays(plain, sent, by_id):
        return None

    cheap = cost_of(builder, REQUESTS).multiply_adds <= CHEAP_REQUEST * by_id.multiply_adds
    broadcast_lone_requests(builder)
    head = extract(builder, kept)
    inputs.connect(head.graph)
    cost.declare(head, by_id.multiply_adds)
    added = {name: keys for keys, name in inputs.groups.items() if keys not in plain_groups}
    for each in filter(None, (head, item_graph)):
        independence.declare(each)
        each.metadata_props.add(key=FACTORED_GROUPS, value=json.dumps(added))
        if each.ByteSize() > MAX_GRAPH_BYTES:
            return None
    # Otherwise a server takes large slices, so as not to repeat the request's work often.
    if cheap:
        head.metadata_props.add(key="sparch.cheap_requests", value="true")
    return Factored(head, item_graph, inputs, sent.multiply_adds, by_id.multiply_adds)
