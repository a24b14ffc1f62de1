"""Keeps small values right in relative terms, since ranking needs the order of small scores."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from onnx import helper
from onnxscript import rewriter
from onnxscript.rewriter.rules.common import _no_op

# Below this, log(1 + x) and exp(x) - 1 round to x in fp32.
TINY = 1e-8
# After these, the error of a small operand is lost among the other terms.
SUMS = ("Conv", "Gemm", "MatMul")
# These make a small operand's relative error matter, wherever they are.
MAGNIFIERS = ("Div", "Log", "Pow", "Reciprocal", "Sqrt")


def log1p(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x.abs() < TINY, x, (1 + x.double()).log().to(x.dtype))


def expm1(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x.abs() < TINY, x, (x.double().exp() - 1).to(x.dtype))


def log_sigmoid(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(max=0) - log1p((-x.abs()).exp())


def softplus(x: torch.Tensor, beta: float = 1, threshold: float = 20) -> torch.Tensor:
    return torch.where(x * beta > threshold, x, log1p((x * beta).exp()) / beta)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.log1p.default: log1p,
    torch.ops.aten.expm1.default: expm1,
    torch.ops.aten.log_sigmoid.default: log_sigmoid,
    torch.ops.aten.softplus.default: softplus,
}


def exact_optimizer() -> AbstractContextManager[Any]:
    """ONNX Script would drop `+ 1e-8` and `* 1.00001`, which it takes for `+ 0` and `* 1`."""
    exact = [rule for rule in rewriter._DEFAULT_REWRITE_RULES if rule not in _no_op.rules.rules]
    return mock.patch.object(rewriter, "_DEFAULT_REWRITE_RULES", tuple(exact))


def rewrite_sigmoids(graph: Any) -> None:
    """ONNX Runtime's Sigmoid is off by up to 1e-7 at any size. It stays where that does no harm."""
    weights = {tensor.name for tensor in graph.initializer}
    delicate = {value.name for value in graph.output}
    for index, node in reversed(list(enumerate(graph.node))):
        needed = not delicate.isdisjoint(node.output)
        is_layer = node.op_type in SUMS and not weights.isdisjoint(node.input)
        if node.op_type in MAGNIFIERS or (needed and not is_layer):
            delicate.update(node.input)
        if node.op_type != "Sigmoid" or not needed:
            continue
        (x,), (y,) = node.input, node.output
        steps = [
            helper.make_node("Constant", [], [f"{y}/1"], value_float=1.0),
            helper.make_node("CastLike", [f"{y}/1", x], [f"{y}/one"]),
            helper.make_node("Neg", [x], [f"{y}/negated"]),
            helper.make_node("Exp", [f"{y}/negated"], [f"{y}/odds"]),
            helper.make_node("Add", [f"{y}/odds", f"{y}/one"], [f"{y}/sum"]),
            helper.make_node("Reciprocal", [f"{y}/sum"], [y]),
        ]
        del graph.node[index]
        for step in reversed(steps):
            graph.node.insert(index, step)
