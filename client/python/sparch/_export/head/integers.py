"""Rewrites the operators that PyTorch's ONNX form or ONNX Runtime gets wrong for some integers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

aten = torch.ops.aten


def for_integers(rewrite: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a decomposition that leaves an operator as it is if any operand is a float."""

    def decomposition(*args: Any, **kwargs: Any) -> Any:
        operands = [each for each in args if isinstance(each, torch.Tensor | float)]
        floats = any(isinstance(each, float) or each.is_floating_point() for each in operands)
        return NotImplemented if floats or args[0].dtype == torch.bool else rewrite(*args, **kwargs)

    return decomposition


def clamp(x: torch.Tensor, min: Any = None, max: Any = None) -> torch.Tensor:
    """ONNX Runtime's Clip, Min and Max misorder some 64-bit integers."""
    x = x if min is None else torch.where(x < min, min, x)
    return x if max is None else torch.where(x > max, max, x)


def divide(a: torch.Tensor, b: Any, *, rounding_mode: str | None) -> Any:
    """The ONNX form would round the operands to floats."""
    if rounding_mode is None:
        return NotImplemented
    floor = aten.floor_divide(a, b)
    if rounding_mode == "floor":
        return floor
    return torch.where((floor < 0) & (floor * b != a), floor + 1, floor)


def stack(tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """The ONNX form does not bring the tensors to one type."""
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return torch.cat([tensor.to(dtype).unsqueeze(dim) for tensor in tensors], dim)


def index(tensor: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Any:
    """The ONNX form passes int32 indices to an operator that takes only int64."""
    wide = [i.long() if i is not None and i.dtype == torch.int32 else i for i in indices]
    same = all(new is old for new, old in zip(wide, indices, strict=True))
    return NotImplemented if same else aten.index.Tensor(tensor, wide)


def index_put(tensor: torch.Tensor, indices: Any, value: torch.Tensor, adds: bool = False) -> Any:
    """The ONNX form of `x[mask] = 1` has sizes that depend on the mask."""
    mask = indices[0]
    is_mask = len(indices) == 1 and mask.dtype == torch.bool and mask.ndim == tensor.ndim
    return (
        torch.where(mask, value, tensor) if is_mask and not (adds or value.ndim) else NotImplemented
    )


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.clamp: clamp,
    aten.clamp_min: clamp,
    aten.maximum: clamp,
    aten.clamp_max: lambda x, limit: clamp(x, max=limit),
    aten.minimum: lambda x, limit: clamp(x, max=limit),
    aten.sign: lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    aten.fmod: lambda a, b: a - divide(a, b, rounding_mode="trunc") * b,
}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(operator, form): for_integers(rewrite)
        for operator, rewrite in REWRITES.items()
        for form in {"default", "Tensor", "Scalar"}.intersection(operator.overloads())
    },
    aten.div.Tensor_mode: for_integers(divide),
    aten.div.Scalar_mode: for_integers(divide),
    aten.index.Tensor: index,
    aten.index_put.default: index_put,
    aten.stack.default: stack,
}
