"""Exports the head, and adds what it needs to the config and to the golden requests."""

import importlib.util
import logging
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import nn

from sparch._export import config as configs
from sparch._export import golden, modules
from sparch._export.head import graph, layout, portable
from sparch._export.head.arguments import Arguments
from sparch._export.head.graph import MAPPING
from sparch._export.head.model import HeadModel, Input, Lengths, LookupInput
from sparch._export.sources import Source
from sparch.errors import ExportError

HEAD_FILE = "head.onnx"
# Tracing uses these candidate counts. No dimension is then 0 or 1, which PyTorch would hard-code.
TRACED = [2, 4, 1]
# ONNX Runtime and PyTorch sum in different orders, so their outputs may differ by this much. The
# relative part is a fraction of an output's largest value.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-4, 1e-6


def tolerance_of(values: torch.Tensor) -> float:
    sizes = torch.cat([values.flatten().abs().nan_to_num(0, 0), torch.zeros(1)])
    return RELATIVE_TOLERANCE * float(sizes.max()) + ABSOLUTE_TOLERANCE


def agree(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    return actual.shape == expected.shape and torch.allclose(actual, expected, 0, tolerance, True)


def load_weights(model: nn.Module, source: Source, prefix: str) -> None:
    """Loads weights into a copy of the user's model, which has its own dicts of tensors."""
    for path, module in model.named_modules(remove_duplicate=False):
        tensors: Any
        for tensors in (module._parameters, module._buffers):
            for name, own in tensors.items():
                key = prefix + modules.join(path, name)
                if own is None or name in module._non_persistent_buffers_set:
                    continue
                # A counter, such as a batch norm's, plays no part in eval mode.
                if name == "num_batches_tracked":
                    tensors[name] = torch.tensor(0)
                    continue
                if key not in source.names or source.spec(key).shape != own.shape or not own.ndim:
                    raise ExportError(
                        f"the head needs {key}, of the shape {list(own.shape)}, which cannot be "
                        "read from the checkpoint; load the model, and leave out checkpoint="
                    )
                value = source.read(key).to(own.dtype)
                tensors[name] = nn.Parameter(value) if isinstance(own, nn.Parameter) else value


def without_lengths(input_: Input) -> LookupInput | str:
    """Returns the sequence that a `Lengths` belongs to, and any other input as it is."""
    return input_.of if isinstance(input_, Lengths) else input_


class Traced(nn.Module):
    def __init__(self, head: HeadModel, inputs: list[Input], unexpanded: bool) -> None:
        super().__init__()
        self.model = head.module  # As a submodule, its weights are found by torch.export.
        self.head, self.inputs, self.unexpanded = head, inputs, unexpanded

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        feed = dict(zip(self.inputs, tensors, strict=True)).__getitem__
        # The values are copied, because an ONNX output cannot be an input or another output.
        return [value.clone() for value in self.head.run(feed, self.unexpanded).values()]


class HeadExport:
    def __init__(
        self,
        model: nn.Module,
        found: modules.Inventory,
        arguments: Arguments,
        request_only: Collection[str],
        checkpoint: tuple[Source, str] | None,
    ) -> None:
        """`checkpoint` has the weights, under a prefix, if the model does not."""
        if not importlib.util.find_spec("onnxscript"):
            raise ExportError("exporting a head needs onnxscript: pip install 'sparch[export]'")
        self.model = HeadModel(model, found, arguments, request_only)
        self.dense, self.request_only = arguments.dense, request_only
        if checkpoint is not None:
            load_weights(self.model.module, *checkpoint)
        for name, tensor in modules.tensors_of(self.model.module).items():
            if tensor.device.type != "cpu":
                raise ExportError(f"the head's {name} must be on the CPU, not on {tensor.device}")
        self.inputs: list[Input] = []
        self.names: dict[Input, str] = {}
        self.outputs_per_request: list[str] = []
        self.outputs = self.discover(unexpanded=True)
        lookups = [x for x in map(without_lengths, self.inputs) if isinstance(x, LookupInput)]
        # Sequences are never repeated for the head, so it needs each candidate's request.
        has_history = any(x.sequence and x.request_only for x in lookups)
        self.unexpanded = self.model.takes_mapping or has_history
        self.discover(self.unexpanded)
        self.bytes = b""
        self.independent_rows = False

    def discover(self, unexpanded: bool) -> list[str]:
        """Runs the head on dummy inputs to record which it reads, and returns its output names."""
        self.unexpanded, self.inputs = unexpanded, [MAPPING] if unexpanded else []

        def feed(input_: Input) -> torch.Tensor:
            if input_ not in self.inputs:
                self.inputs.append(input_)
            return self.dummy_input(input_, TRACED)

        try:
            with torch.no_grad():
                outputs = self.model.run(feed, unexpanded)
        except (RuntimeError, IndexError) as error:
            raise ExportError(
                f"the model fails on another batch than the example: {error}. A sequence may have "
                "any length, so where one id is meant, use to_padded_dense(1), not values()"
            ) from error
        if scalars := [name for name, value in outputs.items() if value.ndim == 0]:
            raise ExportError(f"the model's outputs {scalars} have no row for each candidate")
        self.outputs_per_request = [n for n, value in outputs.items() if len(value) == len(TRACED)]
        return list(outputs)

    def per_request(self, input_: Input) -> bool:
        own = without_lengths(input_)
        request_only = own in self.request_only if isinstance(own, str) else own.request_only
        return self.unexpanded and request_only

    def dummy_input(self, input_: Input, counts: Sequence[int]) -> torch.Tensor:
        request_of = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        rows = len(counts) if self.per_request(input_) else len(request_of)
        if isinstance(input_, Lengths):
            return torch.full((rows,), 2)
        if isinstance(input_, LookupInput):
            steps = [input_.padded_length] if input_.padded_length else []
            jagged = input_.sequence and not steps
            # Zeros would hide most edits that the model makes to its inputs.
            return torch.full((2 * rows if jagged else rows, *steps, input_.dim), -0.5)
        if input_ == MAPPING:
            return request_of
        # A dense feature takes the example's rows, which are in whatever range the model needs.
        repeated = input_ in self.request_only and not self.unexpanded
        picks = request_of if repeated else torch.arange(rows)
        example = self.dense[input_]
        return example.reshape(len(example), -1).float()[picks % len(example)]

    def check_against_model(self) -> None:
        with torch.no_grad():
            fed, expected = self.model.run_original()
            actual = self.model.run(lambda input_: fed[input_].cpu(), self.model.takes_mapping)
        for name, values in expected.items():
            if not agree(actual[name], values, tolerance_of(values)):
                raise ExportError(f"the head alone and the whole model disagree on {name!r}")

    def name_input(self, embedding: LookupInput, config: Any) -> str:
        """Returns the input's key. If that key means something else, it adds a new lookup."""
        uses = configs.uses_of(config)
        own = embedding.collection or "model"
        collections = (own, f"{own} (request)", f"{own} (candidate)")
        use = next(u for u in uses if u.key == embedding.key and u.collection in collections)
        taken = [*(u.key for u in uses), *(group.name for group in config.groups), *self.outputs]
        # A tensor of ids keeps its positions, so its padding ids must not be dropped.
        drops = embedding.padded_length > 0 and use.lookup.HasField("padding_id")
        same = use.padded_length == embedding.padded_length and not drops
        if same and taken.count(embedding.key) == 1:
            return embedding.key
        name = f"{embedding.key}@head"
        while name in taken:
            name += "'"
        collection = config.collections.add(name=name, request_only=embedding.request_only)
        lookup = collection.lookups.add()
        lookup.CopyFrom(use.lookup)
        lookup.key, lookup.padded = name, embedding.padded_length > 0
        lookup.max_length = embedding.padded_length or lookup.max_length
        if drops:
            lookup.ClearField("padding_id")
        return name

    def export(self, config: Any, defaults: Any) -> None:
        for input_ in self.inputs:
            own = without_lengths(input_)
            if own not in self.names:
                self.names[own] = own if isinstance(own, str) else self.name_input(own, config)
            self.names.setdefault(input_, f"{self.names[own]}.lengths")
        uses = configs.uses_of(config)
        taken = {*(u.key for u in uses), *(group.name for group in config.groups)}
        features = {u.lookup.feature for u in uses}
        clashes = taken & {*self.outputs} | {*taken, *features, *self.outputs} & {*self.dense}
        if clashes:
            raise ExportError(f"the names {sorted(clashes)} are taken; rename inputs or outputs")

        model = self.trace()
        groups: dict[tuple[str, ...], str] = {}
        pooled = {
            name for e, name in self.names.items() if isinstance(e, LookupInput) and not e.sequence
        }
        graph.fuse_concatenations(
            model.graph, pooled, lambda keys: groups.setdefault(tuple(keys), f"head.{len(groups)}")
        )
        graph.drop_unused_inputs(model.graph, keep=[MAPPING])
        self.record_independence(model, groups)
        self.bytes = model.SerializeToString()

        for keys, name in groups.items():
            config.groups.add(name=name, keys=keys)
        chosen = configs.per_name("dense_default", defaults, self.dense)
        for name, example in self.dense.items():
            values = torch.tensor(chosen.get(name, []), dtype=torch.float32).flatten().tolist()
            if len(values) not in (0, 1, dim := example[0].numel()):
                raise ExportError(f"dense_default: {name!r} needs 1 or {dim} values")
            config.dense_features.add(
                name=name, dim=dim, request_only=name in self.request_only, default_value=values
            )
        config.head.file, config.head.checksum = HEAD_FILE, xxhash.xxh3_128_hexdigest(self.bytes)

    def rows_of(self, input_: Input) -> str:
        if isinstance(input_, LookupInput) and input_.sequence and not input_.padded_length:
            return layout.ids_of(self.names[input_])
        return layout.REQUESTS if self.per_request(input_) else layout.CANDIDATES

    def record_independence(self, model: Any, groups: Mapping[tuple[str, ...], str]) -> None:
        """Notes in the ONNX model that its rows are independent, or warns that it is unproved."""
        # This imports onnx, which an export without a head does not need.
        from sparch._export.head import independence

        rows = {self.names[input_]: self.rows_of(input_) for input_ in self.inputs}
        rows |= {name: rows[keys[0]] for keys, name in groups.items()}
        if obstacles := independence.obstacles(model, rows):
            warnings.warn(
                "a server will not run the head in slices, because its rows may affect each other:"
                + "".join(f"\n  {output}: {why}" for output, why in obstacles.items()),
                stacklevel=4,
            )
        else:
            self.independent_rows = True
            model.metadata_props.add(key=independence.METADATA_KEY, value="true")

    def trace(self) -> Any:
        traced = Traced(self.model, self.inputs, self.unexpanded).eval()
        example = [self.dummy_input(input_, TRACED) for input_ in self.inputs]
        shapes = ([{0: torch.export.Dim.DYNAMIC} for _ in example],)
        # The exporter warns of every optional package that is not installed.
        logger = logging.getLogger("torch.onnx")
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                program = torch.export.export(
                    traced, (example,), dynamic_shapes=shapes, strict=False
                )
                exported: Any = torch.onnx.export(
                    program.run_decompositions(portable.DECOMPOSITIONS), verbose=False
                )
        except Exception as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise ExportError(
                f"PyTorch cannot export the head for every batch size: {cause} "
                "(len(x) fixes a size, where x.size(0) does not)"
            ) from error
        finally:
            logger.setLevel(level)
        model = exported.model_proto
        old = [value.name for value in (*model.graph.input, *model.graph.output)]
        new = [*(self.names[input_] for input_ in self.inputs), *self.outputs]
        graph.rename(model.graph, dict(zip(old, new, strict=True)))
        return model

    def run_alone(
        self,
        counts: Sequence[int],
        request: int,
        part: range,
        answers: Mapping[str, golden.Expected],
    ) -> dict[str, torch.Tensor]:
        """Runs `part` of one request's candidates. An RPC's requests must not affect each other."""
        first = sum(counts[:request]) + part.start
        own = {True: slice(request, request + 1), False: slice(first, first + len(part))}

        def feed(input_: Input) -> torch.Tensor:
            if isinstance(input_, str):
                whole = self.dummy_input(input_, counts)[own[self.per_request(input_)]]
                return whole * 0 if input_ == MAPPING else whole
            embedding = input_.of if isinstance(input_, Lengths) else input_
            answer, bags = answers[self.names[embedding]], own[embedding.request_only]
            lengths = torch.tensor(answer.lengths)
            offsets = portable.offsets_of(lengths)
            if isinstance(input_, Lengths):
                return lengths[bags]
            if embedding.padded_length:
                return portable.pad(answer.values, offsets, embedding.padded_length)[bags]
            if embedding.sequence:
                return answer.values[offsets[bags.start] : offsets[bags.stop]]
            repeated = embedding.request_only and not self.unexpanded
            return answer.values[bags].repeat(len(part) if repeated else 1, 1)

        with torch.no_grad():
            return self.model.run(feed, self.unexpanded)

    def run_request(
        self, counts: Sequence[int], request: int, answers: Mapping[str, golden.Expected]
    ) -> dict[str, torch.Tensor]:
        """If the graph may run in slices, this checks that PyTorch's own rows bear that out."""
        candidates = range(counts[request])
        whole = self.run_alone(counts, request, candidates, answers)
        if self.independent_rows and len(candidates) > 1:
            for name, values in self.run_alone(counts, request, candidates[1:], answers).items():
                expected = whole[name] if name in self.outputs_per_request else whole[name][1:]
                # A squeeze() in forward drops the axis of a lone row, which the graph may keep.
                if not agree(values.flatten(), expected.flatten(), tolerance_of(whole[name])):
                    raise ExportError(
                        f"the model's {name!r} changes with the number of candidates, which its "
                        "exported graph does not; forward must not branch on that number"
                    )
        return whole

    def add_golden(self, entry: Any, answers: Mapping[str, golden.Expected]) -> None:
        """Adds the head's inputs and outputs to a GoldenRequest whose keys have these `answers`."""
        counts = list(entry.candidates)
        for name, example in self.dense.items():
            rows = torch.arange(len(counts) if name in self.request_only else sum(counts))
            values = example[rows % len(example)].flatten()
            entry.dense_features.add(name=name, values=values.tolist())
        needed = [r for r, count in enumerate(counts) if count or self.outputs_per_request]
        parts = [self.run_request(counts, request, answers) for request in needed]
        for name in self.outputs:
            values = torch.cat([part[name].flatten() for part in parts])
            tolerances = [tolerance_of(values)] * len(values)
            entry.keys.add(name=name, from_head=True, values=values.tolist(), tolerances=tolerances)
