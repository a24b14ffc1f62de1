"""Recognises `portable.pad` in an ONNX graph.

Its offsets depend on earlier rows, so none of its steps is proved alone. Together they give each
bag its own ids.
"""

from typing import Any

from sparch._export.head.layout import Node, Rows, Value

INT64_MAX = 2**63 - 1


def lengths_behind(bounds: Any, start: int, end: int) -> Value | None:
    """Returns the lengths, if `bounds` is `offsets_of(lengths)[start:end, None]`."""
    match bounds:
        case Node("Unsqueeze", [Node("Slice", [offsets, *_]) as cut, Value(items=(1,) | (-1,))]):
            if (cut.ints(1), cut.ints(2)) != ([start], [end]) or cut.ints(4) not in ([], [1]):
                return None
        case _:
            return None
    match offsets:
        case Node(
            "Concat",
            [Value(items=(0,)), Node("CumSum", [Value(shape=(_,)) as lengths, _]) as total],
        ) if not any(total.attributes.values()):
            return lengths
    return None


def padded_sequence(node: Node) -> Value | None:
    """Returns the output of `node` if that is the last step of padding a sequence."""
    match node:
        case Node(
            "Gather",
            [
                Node(
                    "Concat",
                    [Value(shape=(1, *_), rows=None, counts_rows=False), Value() as ids],
                    {"axis": 0},
                ),
                Node(
                    "Where",
                    [
                        Node("Less", [positions, ends]),
                        Node("Add", [shifted, Value(shape=(), items=(1,))]),
                        Value(shape=(), items=(0,)),
                    ],
                ),
            ],
        ) if shifted is positions and not node.attributes.get("axis"):
            pass
        case _:
            return None
    match positions:
        case Node("Add", [starts, Value(shape=(int(length),), items=steps)]):
            lengths = lengths_behind(starts, 0, -1)
            if (
                lengths is not None
                and lengths is lengths_behind(ends, 1, INT64_MAX)
                and steps == tuple(range(length))
                and ids.shape[0] == Rows(lengths.lengths_of or "")
            ):
                return Value(ids.type, (lengths.shape[0], length, *ids.shape[1:]))
    return None
