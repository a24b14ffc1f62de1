"""Rewrites FBGEMM's jagged and regrouping operators with PyTorch operators that ONNX has."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from sparch.errors import ExportError


def offsets_of(lengths: torch.Tensor) -> torch.Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def pad(values: torch.Tensor, offsets: torch.Tensor, length: Any, fill: float = 0) -> torch.Tensor:
    positions = offsets[:-1, None] + torch.arange(length)
    rows = torch.cat([values.new_full((1, *values.shape[1:]), fill), values])
    picks = torch.where(positions < offsets[1:, None], positions + 1, 0)
    return torch.nn.functional.embedding(picks, rows)


def unedited(tensor: torch.Tensor) -> bool:
    # PyTorch counts the edits in place of any tensor that was not made in inference mode.
    return not tensor.is_inference() and tensor._version == 0


def jagged_to_padded_dense(
    values: torch.Tensor, offsets: Any, max_lengths: Any, padding_value: float = 0
) -> torch.Tensor:
    ((only,), (length,)) = offsets, max_lengths
    # Sequences that are repeated for each candidate are padded first, and so once per request.
    source: Any = getattr(values, "repeated_from", None)
    if source is not None and only is source.offsets() and unedited(only):
        padded: torch.Tensor = source.to_padded_dense(length, padding_value)
        return padded
    return pad(values, only, length, padding_value)


def jagged_2d_to_dense(
    values: torch.Tensor, offsets: torch.Tensor, max_sequence_length: Any
) -> torch.Tensor:
    return jagged_to_padded_dense(values, [offsets], [max_sequence_length])


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """PyTorch gives zeros where all is masked, as for an empty history. Its ONNX form gives NaN."""
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    logits = query @ key.transpose(-2, -1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2])
    if attn_mask is None:
        return logits.softmax(-1) @ value
    additive = attn_mask.is_floating_point()
    masked = logits + attn_mask if additive else logits.where(attn_mask, -torch.inf)
    return masked.softmax(-1).masked_fill(masked.amax(-1, keepdim=True) == -torch.inf, 0) @ value


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.scaled_dot_product_attention.default: attention,
}
OPERATORS: dict[str, Callable[..., torch.Tensor]] = {
    "fbgemm.jagged_to_padded_dense": jagged_to_padded_dense,
    "fbgemm.jagged_2d_to_dense": jagged_2d_to_dense,
    "fbgemm.asynchronous_complete_cumsum": offsets_of,
}


class Portable(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "_pack_padded_sequence":
            raise NotImplementedError(
                "pack_padded_sequence gives shapes that depend on the lengths"
            )
        return OPERATORS.get(str(func).removesuffix(".default"), func)(*args, **(kwargs or {}))


def regroup(tensors: Sequence[Any], groups: Sequence[Sequence[str]]) -> list[torch.Tensor]:
    by_key = {key: value for tensor in tensors for key, value in tensor.to_dict().items()}
    return [torch.cat([by_key[key] for key in group], 1) for group in groups]


@contextlib.contextmanager
def portable_operators() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(Portable())
        # The fused kernels of multi-head attention have no ONNX form.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        if torchrec := sys.modules.get("torchrec"):
            patch = mock.patch.object(torchrec.KeyedTensor, "regroup", staticmethod(regroup))
            stack.enter_context(patch)
        yield


def keyed_tensor(parts: Mapping[str, torch.Tensor]) -> Any:
    """Makes a KeyedTensor that returns `parts` as they are, which saves a concat and a split."""
    widths = [part.shape[1] for part in parts.values()]
    methods = {"to_dict": lambda _: dict(parts), "__getitem__": lambda _, key: parts[key]}
    subclass = type("Pooled", (sys.modules["torchrec"].KeyedTensor,), methods)
    return subclass(list(parts), widths, torch.cat([*parts.values()], 1))


def jagged_tensor(
    values: torch.Tensor, lengths: torch.Tensor, request_of: torch.Tensor | None
) -> Any:
    """Makes a lazily computed JaggedTensor. If given, `request_of` has the bag of each row."""
    offsets = offsets_of(lengths)

    def of_rows(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if request_of is None else tensor.index_select(0, request_of)

    # The model may edit the values in place, so every call must return the same tensor.
    repeated: torch.Tensor | None = None

    def flat(this: Any) -> torch.Tensor:
        nonlocal repeated
        if request_of is None:
            return values
        if repeated is None:
            longest: Any = lengths.max().item()
            positions = of_rows(offsets[:-1, None] + torch.arange(longest))
            real = torch.arange(longest) < this.lengths()[:, None]
            repeated = values.index_select(0, positions[real])
            vars(repeated)["repeated_from"] = this
        return repeated

    def padded(this: Any, desired_length: Any = None, padding_value: float = 0) -> torch.Tensor:
        length = of_rows(lengths).max().item() if desired_length is None else desired_length
        if repeated is not None and not unedited(repeated):
            return pad(repeated, this.offsets(), length, padding_value)
        rows = of_rows(pad(values, offsets, length, padding_value))
        # An edit through .data is not counted, but shows when the values are real.
        if repeated is not None and not torch.compiler.is_compiling():
            edited = pad(repeated, this.offsets(), length, padding_value)
            if not rows.allclose(edited, rtol=0, atol=0, equal_nan=True):
                raise ExportError("the model edits a sequence's values through .data; edit a copy")
        return rows

    own = of_rows(lengths)
    methods = {"values": flat, "to_padded_dense": padded}
    subclass = type("Sequences", (sys.modules["torchrec"].JaggedTensor,), methods)
    return subclass(values, lengths=own, offsets=offsets_of(own))
