"""Proves from a head's ONNX graph that no row affects another, so that it may run in slices.

This is an abstract interpretation: each operator turns `Value`s into `Value`s, or is unproved. It
trusts the shapes of the graph's inputs, and none of the shapes that the graph declares inside.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from sparch._export.head import axes, sizes
from sparch._export.head.graph import COUNTS, MAPPING
from sparch._export.head.layout import (
    CANDIDATES,
    REQUESTS,
    Dim,
    Node,
    Rows,
    UnprovedError,
    Value,
    ids_of,
)
from sparch._export.head.padding import padded_sequence

METADATA_KEY = "sparch.independent_rows"
# Some operators had other meanings before the first, and may get others after the last.
OPSETS = range(18, 25)
MAX_ITEMS = 1 << 16
# ONNX infers the fixed sizes of an output as if there were this many rows. The proof does not rest
# on the number: those sizes cannot depend on an axis that runs in step with another.
SOME_ROWS = 1009
# These only move the elements of their first input, so request numbers stay what they are.
MOVES = ("Expand", "Reshape", "Squeeze", "Unsqueeze")
FLOAT_ZERO = Value(TensorProto.FLOAT, (1,))
Known = Mapping[str, Value | Node]


def declare(model: Any) -> None:
    """Notes in an ONNX model that its rows are independent."""
    model.metadata_props.add(key=METADATA_KEY, value="true")


def constant(tensor: Any) -> Value:
    known = tensor.data_type == TensorProto.INT64 and sizes.volume(tensor.dims) <= MAX_ITEMS
    items = tuple(numpy_helper.to_array(tensor).ravel().tolist()) if known else None
    return Value(tensor.data_type, tuple(tensor.dims), items)


def attribute(proto: Any) -> Any:
    return constant(proto.t) if proto.HasField("t") else helper.get_attribute_value(proto)


def fixed_shape(type_: Any) -> list[Dim]:
    dims = type_.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") else -1 for dim in dims]


def infer(proto: Any, node: Node, opset: int) -> list[tuple[int, list[Dim]]]:
    """Returns the type and shape that ONNX gives to each output."""
    types, data = {}, {}
    for name, value in zip(proto.input, node.inputs, strict=True):
        if value is not None:
            shape = [SOME_ROWS if isinstance(dim, Rows) else dim for dim in value.shape]
            types[name] = helper.make_tensor_type_proto(value.type, shape)
            if value.items is not None and not value.counts_rows:
                data[name] = numpy_helper.from_array(np.array(value.items, "int64").reshape(shape))
    schema = onnx.defs.get_schema(node.op, opset)
    inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
    outputs = [
        inferred[name] for name in proto.output[: None if node.op in axes.MANY_OUTPUTS else 1]
    ]
    if any(not t.tensor_type.HasField("shape") or -1 in fixed_shape(t) for t in outputs):
        raise UnprovedError("has an output of unknown size")
    return [(t.tensor_type.elem_type, fixed_shape(t)) for t in outputs]


def place_rows(node: Node, shape: list[Dim]) -> list[Dim]:
    """Puts the inputs' rows into the output's `shape`, if they all run in step with one axis."""
    in_step = axes.RULES[node.op](node, len(shape))
    dims = [
        (dim, in_step[index][axis] if index < len(in_step) else None)
        for index, value in enumerate(node.inputs)
        for axis, dim in enumerate(value.shape if value else ())
    ]
    for dim, axis in dims:
        if isinstance(dim, Rows):
            if axis is None:
                raise UnprovedError(f"works across {dim.of}")
            if shape[axis] == SOME_ROWS:
                shape[axis] = dim
    # Fixed sizes are checked too, because ONNX's inference overlooks broadcasting in an Einsum.
    if any(axis is not None and dim not in (1, shape[axis]) for dim, axis in dims):
        raise UnprovedError("lines up axes that may have different sizes")
    return shape


def by_request(node: Node) -> Node:
    """If `node` gives each candidate its request's row, returns it as a lookup in a fixed table."""
    match node:
        case Node("Gather" | "GatherElements", [table, Value(request_numbers=True) as numbers]):
            axis = node.attributes.get("axis", 0)
        case Node("GatherND", [table, Value(shape=(*_, 1), request_numbers=True) as numbers]):
            axis = node.attributes.get("batch_dims", 0)
        case _:
            return node
    if table.shape[axis] != Rows(REQUESTS):
        return node
    shape = tuple(1 if isinstance(dim, Rows) else dim for dim in table.shape)
    inputs = [replace(table, shape=shape), replace(numbers, request_numbers=False)]
    return replace(node, inputs=inputs)


def evaluate(proto: Any, node: Node, opset: int) -> Sequence[Value]:
    """Returns the outputs of a node whose inputs are all proved."""
    if node.op == "Constant":
        ((kind, content),) = node.attributes.items()
        if isinstance(content, Value):
            return [content]
        return [
            constant(numpy_helper.from_array(np.array(content, "i8" if "int" in kind else "f4")))
        ]
    if node.op == "Shape":
        dims = node.inputs[0].shape[node.attributes.get("start") : node.attributes.get("end")]
        return [Value(TensorProto.INT64, (len(dims),), tuple(map(sizes.size_of, dims)))]
    alone = node.op in ("Concat", "Identity", "Max") and len(node.inputs) == 1
    if alone or (node.op == "Cast" and node.attributes["to"] == node.inputs[0].type):
        return node.inputs
    if node.op not in axes.RULES and node.op not in sizes.SHAPERS:
        raise UnprovedError("is not an operator that the proof knows")

    node = by_request(node)
    folded, shaper = sizes.fold(node), sizes.SHAPERS.get(node.op)
    operands = [value for value in node.inputs[: -1 if shaper else None] if value]
    if folded is None and any(value.counts_rows for value in operands):
        raise UnprovedError("computes with the number of rows")
    numbers = any(value.request_numbers for value in operands)
    if numbers and node.op not in MOVES:
        raise UnprovedError(f"uses {MAPPING} other than to pick a request's row")

    if shaper is None:
        outputs = [(type_, place_rows(node, shape)) for type_, shape in infer(proto, node, opset)]
    elif node.inputs[-1].items is None:
        raise UnprovedError("has an output of unknown size")
    else:
        source = operands[0] if operands else node.attributes.get("value", FLOAT_ZERO)
        outputs = [(source.type, shaper(node, [*node.inputs[-1].items]))]
    items = None if folded is None else tuple(folded)
    return [Value(type_, tuple(shape), items, numbers) for type_, shape in outputs]


def attributes_of(proto: Any) -> dict[str, Any]:
    return {each.name: attribute(each) for each in proto.attribute}


def node_of(proto: Any, known: Known) -> Node:
    op = f"{proto.domain}.{proto.op_type}" if proto.domain else proto.op_type
    return Node(op, [known[name] if name else None for name in proto.input], attributes_of(proto))


def outputs_of(proto: Any, known: Known, opset: int) -> dict[str, Value | Node]:
    """Returns what is known of a node's outputs."""
    node = node_of(proto, known)
    outputs: Sequence[Value] = []
    why = "has a further output"
    try:
        if opset not in OPSETS:
            raise UnprovedError(f"is of the unknown operator set {opset}")
        if not any(isinstance(value, Node) for value in node.inputs):
            outputs = evaluate(proto, node, opset)
        elif padded := padded_sequence(node):
            outputs = [padded]
    except UnprovedError as error:
        why = str(error)
    except Exception:  # A node that ONNX's inference refuses must not stop the export.
        why = "has inputs that fit only some numbers of rows, or none"
    earlier = (value.obstacle for value in node.inputs if isinstance(value, Node))
    node.obstacle = next(earlier, f"{node.op} ({proto.name or proto.output[0]}) {why}")
    return {**dict.fromkeys(proto.output, node), **dict(zip(proto.output, outputs, strict=False))}


def analyse(model: Any, rows: Mapping[str, str]) -> dict[str, Value | Node]:
    """Returns what is known of each value. `rows` says what each input has a row for."""
    opset = next((each.version for each in model.opset_import if not each.domain), 0)
    known: dict[str, Value | Node] = {t.name: constant(t) for t in model.graph.initializer}
    known |= {name: Value(TensorProto.INT64, (1,), (Rows(of),)) for of, name in COUNTS.items()}
    for port in model.graph.input:
        if port.name in COUNTS.values():
            continue
        name, shape = port.name, (Rows(rows[port.name]), *fixed_shape(port.type)[1:])
        counted = ids_of(name.removesuffix(".lengths")) if name.endswith(".lengths") else None
        known[name] = Value(port.type.tensor_type.elem_type, shape, None, name == MAPPING, counted)
        if -1 in shape:
            known[name] = Node("", [], {}, f"the input {name!r} has a second axis of unknown size")
    for proto in model.graph.node:
        known |= outputs_of(proto, known, opset)
    return known


def obstacles(model: Any, known: Known) -> dict[str, str]:
    """Returns the outputs whose rows are not proved independent, each with the reason."""
    found = {}
    for port in model.graph.output:
        match known[port.name]:
            case Node(obstacle=obstacle):
                found[port.name] = obstacle
            case Value(shape=shape, request_numbers=numbers):
                if numbers or shape[:1] not in ((Rows(CANDIDATES),), (Rows(REQUESTS),)):
                    found[port.name] = "its first axis is not the candidates or the requests"
    return found
