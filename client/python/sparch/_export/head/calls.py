"""Intercepts a model's calls of F.embedding and F.embedding_bag, which the nn modules make too."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from sparch._export import modules
from sparch.errors import ExportError

SIGNATURES = {
    f: inspect.signature(f) for f in (nn.functional.embedding, nn.functional.embedding_bag)
}


@dataclass(frozen=True)
class EmbeddingCall:
    number: int  # Its position among the calls of one forward.
    key: str  # The table's key in the model's state_dict.
    function: Callable[..., torch.Tensor]
    arguments: dict[str, Any]

    @property
    def ids(self) -> Any:
        return self.arguments["input"]

    @property
    def pooling(self) -> str:
        return str(self.arguments.get("mode", "none")).upper()

    def run(self, **changes: Any) -> torch.Tensor:
        return self.function(**self.arguments | changes)


class EmbeddingCalls(TorchFunctionMode):
    """Hands `handle` each call on one of the model's tensors that is among `keys`."""

    def __init__(
        self,
        model: nn.Module,
        keys: Collection[str],
        handle: Callable[[EmbeddingCall], torch.Tensor],
    ) -> None:
        super().__init__()
        tensors = reversed(modules.tensors_of(model).items())
        self.keys = {id(tensor): key for key, tensor in tensors if key in keys}
        self.handle, self.count = handle, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in SIGNATURES:
            bound = SIGNATURES[func].bind(*args, **(kwargs or {}))
            bound.apply_defaults()
            table = bound.arguments["weight"]
            if id(table) in self.keys:
                call = EmbeddingCall(self.count, self.keys[id(table)], func, bound.arguments)
                if call.pooling == "MAX" or call.arguments["max_norm"] is not None:
                    raise ExportError(f"{call.key} is read with max or max_norm; use exclude=")
                self.count += 1
                # sparch's rows and sums are fp32, also where the table has half precision.
                return self.handle(call).to(torch.promote_types(table.dtype, torch.float32))
        return self.other(func, args, kwargs or {})

    def other(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)
