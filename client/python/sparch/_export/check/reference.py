"""The user's own model, which reads the folder's rows wherever those are not its own."""

from collections.abc import Mapping
from typing import Any

import torch

from sparch._export import golden, modules
from sparch._export.check.served import Rows, Served
from sparch._export.head.calls import EmbeddingCall, EmbeddingCalls
from sparch._export.head.copies import Function
from sparch._export.head.eager import Outputs, answered, unchanged
from sparch._export.head.example import split_bags


class Reference:
    def __init__(self, served: Served, rows: Rows) -> None:
        self.served, self.rows, self.head = served, rows, served.head
        self.subject = self.head.subject
        self.names = {
            x.table.key: x.table.name for c in self.head.found.collections for x in c.lookups
        }
        self.own = modules.tensors_of(self.subject.model)

    def has_rows(self, key: str) -> bool:
        """Returns whether the model has the very rows, on the CPU, and sums them in fp32."""
        table = self.rows.tables[self.names[key]]
        same = self.rows.as_trained or table.format == table.source_format
        live = self.subject.weights.checkpoint is None and self.own[key].device.type == "cpu"
        return live and same and self.own[key].dtype not in (torch.float16, torch.bfloat16)

    def embed(self, call: EmbeddingCall) -> torch.Tensor:
        if call.number not in self.head.cut.served or call.key not in self.names:
            return call.run()
        if self.has_rows(call.key):
            return call.run(weight=self.own[call.key])
        rows, padding = len(self.own[call.key]), call.arguments["padding_idx"]
        if call.ids.numel() and not 0 <= call.ids.min() <= call.ids.max() < rows:
            raise IndexError("index out of range in self")
        extra = torch.tensor([0 if padding is None else padding % rows])
        distinct, ids = torch.unique(torch.cat([call.ids.flatten(), extra]), return_inverse=True)
        changes = {
            "input": ids[:-1].view(call.ids.shape).to(call.ids.dtype),
            "weight": self.rows.values(self.names[call.key], distinct),
            "padding_idx": None if padding is None else int(ids[-1]),
        }
        if (weights := call.arguments.get("per_sample_weights")) is not None:
            changes["per_sample_weights"] = weights.float()
        return call.run(**changes)

    def stand_in(self, collection: modules.Collection) -> Function:
        output_type = getattr(collection.module, "output_dtype", lambda: torch.float32)()
        if output_type == torch.float32 and all(
            self.has_rows(x.table.key) for x in collection.lookups
        ):
            return unchanged(collection)
        path = collection.path or "model"
        names = path, f"{path} (request)", f"{path} (candidate)"
        indices = {u.key: i for i, u in enumerate(self.served.uses) if u.collection in names}

        def answer(lookup: modules.Lookup, given: Any) -> tuple[torch.Tensor, torch.Tensor]:
            request, index = golden.Request([]), indices[lookup.key]
            bags = split_bags(given.values(), given.weights_or_none(), given.lengths())
            request.set_bags(lookup.feature, bags)
            found = self.rows.answer(index, self.served.plain_lookups[index], request)
            return found.values, torch.tensor(found.lengths)

        return answered(collection, answer)

    def run(self, leaves: Mapping[str, Any]) -> Outputs:
        keys = self.subject.table_keys
        return self.subject.run(
            leaves, self.stand_in, lambda m: EmbeddingCalls(m, keys, self.embed)
        )
