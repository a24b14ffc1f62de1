"""Captures the whole model as one ONNX graph."""

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sparch._export import refusals
from sparch._export.head import accuracy, graph, integers, layout, portable
from sparch._export.head.graph import MAPPING
from sparch._export.head.model import HeadModel, Input, Lengths, LookupInput, Site
from sparch.errors import ExportError

# Tracing uses these candidate counts. No dimension is then 0 or 1, which PyTorch would hard-code.
TRACED = [2, 4, 1]
# This is the most candidates that a server gives a head at once.
MAX_CANDIDATES = 1 << 16
DECOMPOSITIONS = portable.DECOMPOSITIONS | accuracy.DECOMPOSITIONS | integers.DECOMPOSITIONS
UNTRACEABLE = "PyTorch cannot export the model for every batch size"


@dataclass
class Trace:
    model: Any  # An ONNX ModelProto.
    inputs: dict[str, Input]  # By their names in the graph. A field's is its own.
    # What each input has a row for. Unless the model takes the mapping, that is the candidates for
    # most request-only ones too.
    rows: dict[str, str]
    outputs: dict[str, str]  # Their names in the graph, by the model's names.
    outputs_per_request: list[str]
    lines: dict[str, str]  # The user's line, by the name of the node.
    # The trace assumed at most these numbers of rows. That may be a branch in forward, or harmless.
    assumed_sizes: set[int]


class Traced(nn.Module):
    def __init__(self, head: HeadModel, inputs: list[Input], unexpanded: bool) -> None:
        super().__init__()
        self.model = head.module  # As a submodule, its weights are found by torch.export.
        self.head, self.inputs, self.unexpanded = head, inputs, unexpanded

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        feed = dict(zip(self.inputs, tensors, strict=True)).__getitem__
        # The values are copied, because an ONNX output cannot be an input or another output.
        return [value.clone() for value in self.head.run(feed, self.unexpanded).values()]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporter warns of every optional package that is not installed."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        logger.setLevel(level)


def is_table(input_: Input) -> bool:
    return isinstance(input_, Site) and input_.flat_bags is None


def name_of(input_: Input) -> str:
    """Returns an input's name in the graph, until the config gives it its public one."""
    if isinstance(input_, Lengths):
        return f"{name_of(input_.of)}.lengths"
    if isinstance(input_, LookupInput):
        return f"/lookup/{input_.collection}/{input_.key}"
    return f"/site/{input_.number}" if isinstance(input_, Site) else input_


class Tracer:
    def __init__(self, head: HeadModel) -> None:
        self.head, self.example = head, head.example
        self.batch = self.example.draw(TRACED)
        self.taken = self.example.as_taken(self.batch)
        self.inputs: list[Input] = []
        self.discover(unexpanded=True)
        # Sequences are never repeated for the head, so it needs each candidate's request.
        lookups = [x.of if isinstance(x, Lengths) else x for x in self.inputs]
        has_history = any(
            isinstance(x, LookupInput) and x.sequence and x.request_only for x in lookups
        )
        self.outputs = self.discover(self.example.takes_mapping or has_history)

    def discover(self, unexpanded: bool) -> dict[str, torch.Tensor]:
        """Runs the model on dummy inputs to record which it reads."""
        self.unexpanded, self.inputs = unexpanded, [MAPPING] if unexpanded else []

        def feed(input_: Input) -> torch.Tensor:
            if input_ not in self.inputs:
                self.inputs.append(input_)
            return self.dummy_input(input_)

        way_out = (
            "It must take any number of rows. A TorchRec sequence may have any length too, so "
            "where one id is meant, use to_padded_dense(1), not values()."
        )
        what = "the model fails on another batch than the example"
        with refusals.refusing(what, way_out), torch.no_grad():
            outputs = self.head.run(feed, unexpanded)
        rows = [sum(TRACED), *([len(TRACED)] if self.example.takes_mapping else [])]
        if odd := [
            name for name, value in outputs.items() if not value.ndim or len(value) not in rows
        ]:
            raise ExportError(f"the model's outputs {odd} have no row for each candidate")
        return outputs

    def per_request(self, input_: Input) -> bool:
        own = input_.of if isinstance(input_, Lengths) else input_
        if isinstance(own, LookupInput):
            return self.unexpanded and own.request_only
        name = own.flat_bags if isinstance(own, Site) else own
        return self.example.takes_mapping and name in self.example.request_only

    def dummy_input(self, input_: Input) -> torch.Tensor:
        if input_ == MAPPING:
            return self.batch.request_of
        if isinstance(input_, str):
            values: torch.Tensor = self.taken[input_]
            return (values.float() if values.is_floating_point() else values.long()).contiguous()
        rows = len(TRACED) if self.per_request(input_) else sum(TRACED)
        if isinstance(input_, Lengths):
            return torch.full((rows,), 2)
        if isinstance(input_, LookupInput) and input_.sequence:
            rows *= 2
        # Zeros would hide most edits that the model makes to its inputs.
        return torch.full((2 if is_table(input_) else rows, input_.dim), -0.5)

    def export_program(self) -> Any:
        example = [self.dummy_input(input_) for input_ in self.inputs]
        shapes = ([None if is_table(x) else {0: torch.export.Dim.DYNAMIC} for x in self.inputs],)
        traced = Traced(self.head, self.inputs, self.unexpanded).eval()
        with refusals.refusing(UNTRACEABLE, refusals.REWRITE):
            program = torch.export.export(traced, (example,), dynamic_shapes=shapes, strict=False)
            return program.run_decompositions(DECOMPOSITIONS)

    def trace(self) -> Trace:
        with quietly(), accuracy.exact_optimizer():
            program = self.export_program()
            try:
                exported: Any = torch.onnx.export(program, verbose=False)
            except Exception as error:
                named = re.findall(r"%(\w+) :", " ".join(map(str, refusals.causes_of(error))))
                nodes = [node for node in program.graph.nodes if node.name in named[:1]]
                line = "".join(refusals.line_in(node.stack_trace or "") for node in nodes)
                what = f"ONNX has no form of {nodes[0].target}" if nodes else UNTRACEABLE
                raise refusals.refusal(what, error, line, refusals.REWRITE) from error
        model = exported.model_proto
        lines = {
            node.name: refusals.line_in("".join(entry.value for entry in node.metadata_props))
            for node in model.graph.node
        }
        inputs = {name_of(input_): input_ for input_ in self.inputs}
        outputs = {name: f"/output/{name}" for name in self.outputs}
        old = [value.name for value in (*model.graph.input, *model.graph.output)]
        graph.rename(model.graph, dict(zip(old, [*inputs, *outputs.values()], strict=True)), "/")
        rows = {name: self.rows_of(name, x) for name, x in inputs.items() if not is_table(x)}
        per_request = [name for name, value in self.outputs.items() if len(value) == len(TRACED)]
        ranges = [r for symbol, r in program.range_constraints.items() if str(symbol)[0] == "s"]
        assumed = {int(sizes.upper) for sizes in ranges if sizes.upper < MAX_CANDIDATES}
        return Trace(model, inputs, rows, outputs, per_request, lines, assumed)

    def rows_of(self, name: str, input_: Input) -> str:
        if isinstance(input_, LookupInput) and input_.sequence:
            return layout.ids_of(name)
        return layout.REQUESTS if self.per_request(input_) else layout.CANDIDATES
