"""Exports a model folder from a module, or from a checkpoint and a config."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparch._calls import names
from sparch._export import config as configs
from sparch._export import formats, modules, optimizers, rules
from sparch._export.folder import Report, write_folder
from sparch._export.head.arguments import Arguments
from sparch._export.head.head import HeadExport
from sparch._export.sources import Source, StateDict, find_prefix, open_checkpoint
from sparch._export.state import StateFinder
from sparch.errors import ExportError

Location = str | os.PathLike[str]


def find_tensors(
    config: Any, source: Source, prefix: str | None, aliases: Mapping[str, list[str]]
) -> str:
    """Changes every tensor's name in `config` to its key in `source`, and returns their prefix.

    The key without the prefix becomes the `source` of those that have none.
    """
    maps = [table.id_map for table in config.tables if table.HasField("id_map")]
    lookups = [lookup for collection in config.collections for lookup in collection.lookups]
    vectors = [lookup.position_weights for lookup in lookups if lookup.HasField("position_weights")]
    entries = [(t, aliases.get(t.name) or [t.tensor or t.name]) for t in config.tables]
    vectors += [*(m.ids for m in maps), *(m.rows for m in maps)]
    entries += [(v, [v.tensor]) for v in vectors]
    prefix = find_prefix(source, [names for _, names in entries], prefix)
    for entry, known_as in entries:
        entry.tensor = next(prefix + name for name in known_as if prefix + name in source.names)
        entry.source = entry.source or entry.tensor.removeprefix(prefix)
    return prefix


def kept_states(
    config: Any,
    keep: bool | Collection[str],
    checkpoint: Location | Mapping[str, Any] | None,
    weights: Source,
    prefix: str,
) -> dict[str, StateFinder]:
    """Returns where to look for the optimizer state of each table that keeps it."""
    kept = configs.selection("keep_optimizer_state", keep, [t.name for t in config.tables])
    if checkpoint is not None and not kept:
        raise ExportError("optimizer_checkpoint needs keep_optimizer_state")
    source = weights if checkpoint is None else open_checkpoint(checkpoint)
    return dict.fromkeys(kept, StateFinder(source, weights, prefix))


def check_shape(table: modules.Table, own: torch.Tensor, source: Source, key: str) -> None:
    """Packed rows do not record their format, so only their width can be checked."""
    spec, widths = source.spec(key), {table.dim}
    if not spec.dtype.is_floating_point and table.format is not None:
        exact = formats.row_bytes(table.format, table.dim)
        if f"{key}_qscale" in source.names:
            widths = {exact - formats.HEADER_BYTES}
        else:
            widths = {exact, -(-exact // 16) * 16, getattr(own, "elem", own).shape[1]}
    if spec.shape not in [(table.rows, width) for width in widths]:
        raise ExportError(
            f"table {table.name!r} is {table.rows} x {table.dim} in {table.format or 'floats'}, "
            f"but {key} is {spec.shape} in {spec.dtype}"
        )


def export(
    module: nn.Module,
    path: Location,
    *,
    request_only: Collection[str] = (),
    groups: Mapping[str, Sequence[str]] | None = None,
    quantize: str | Mapping[str, str] | None = None,
    checkpoint: Location | Mapping[str, Any] | None = None,
    checkpoint_prefix: str | None = None,
    duplicate_keys: str | None = None,
    out_of_range: str | Mapping[str, str] = "reject",
    padding_id: int | Mapping[str, int] | None = None,
    default_id: int | Mapping[str, int] | None = None,
    max_length: int | Mapping[str, int] | None = None,
    keep: str | Mapping[str, str] | None = None,
    padded: Collection[str] = (),
    features: Mapping[str, Sequence[str]] | None = None,
    weighted: Collection[str] = (),
    exclude: Collection[str] = (),
    example_inputs: Any = None,
    dense_default: float | Mapping[str, Any] | None = None,
    optimizer: str | Mapping[str, str] | None = None,
    fused_params: Any = None,
    keep_optimizer_state: bool | Collection[str] = False,
    optimizer_checkpoint: Location | Mapping[str, Any] | None = None,
    placement: str | Mapping[str, str] | None = None,
    mutable: bool | Collection[str] = False,
    mean_length: float | Mapping[str, float] | None = None,
    usual_candidates: int | None = None,
) -> Report:
    """Writes the embedding collections inside `module` to a new model folder at `path`.

    Args:
        request_only: the features that belong to the request, not to each candidate.
        groups: keys by output name. By default those of the model's KTRegroupAsDict, if any.
        quantize: "int8", "int4", "int2", "fp8", "fp16", "bf16" or "fp32"; or a dict by table.
        checkpoint: where the weights are, if not in `module`, which may then be on the meta
            device: a state_dict, a file from torch.save, safetensors, or a distributed checkpoint.
        checkpoint_prefix: what precedes the module's own keys there, unless it is obvious.
        duplicate_keys: "concat", "first" or "last", for a key that several collections produce.
        out_of_range: "reject", "skip", "row_zero" or "modulo"; or a dict by table.
        padding_id, default_id, max_length, keep: one value, or a dict by feature. `keep` is
            "first" or "last".
        padded: the sequence features to return as [bags, max_length, dim].
        features: the features that each nn.EmbeddingBag or nn.Embedding looks up, by its path. By
            default one, named as the module is.
        weighted: the features of nn.EmbeddingBags that come with per_sample_weights.
        exclude: paths of modules to leave out, or with a head, to leave in it.
        example_inputs: arguments of `module`'s forward, as a tuple or a dict by name. With them,
            all that follows the embedding modules is exported as the head. Each float tensor is a
            dense feature, named as its parameter is.
        dense_default: what an empty cell of a dense feature is; one value, or a dict by feature of
            one value or one per column. By default 0.
        optimizer: "sgd", "rowwise_adagrad", "adagrad", "adam" or "unknown"; or a dict by table. By
            default the one applied to the table's weight in backward, else that of `fused_params`.
        fused_params: the dict that training gives its sharders; or a sharder, or a list of them.
        keep_optimizer_state: True, or the tables whose rows are to carry their optimizer's state.
        optimizer_checkpoint: where that state is, if not in `checkpoint`.
        placement: "auto", "gpu", "ram", "ssd" or "redis"; or a dict by table.
        mutable: True, or the tables that take updates while they are served.
        mean_length: for the planner, the ids in an average bag; or a dict by feature.
        usual_candidates: for the planner, the candidates in a usual request.

    Raises:
        ExportError: naming what cannot be reproduced. Nothing is then left at `path`.
    """
    found = modules.find(module, names(exclude), features or {}, names(weighted))
    taken = {x.feature: x for c in found.collections for x in c.lookups if x.weighted}
    configs.per_name("weighted", dict.fromkeys(names(weighted)), taken)
    tables = configs.distinct_tables(found)
    lookup_options = {
        "padding_id": padding_id,
        "default_id": default_id,
        "max_length": max_length,
        "keep": keep,
        "mean_length": mean_length,
        "padded": dict.fromkeys(names(padded), True),
    }
    arguments = None if example_inputs is None else Arguments(module, example_inputs)
    if arguments is None and dense_default is not None:
        raise ExportError("dense_default needs example_inputs")
    dense = {} if arguments is None else arguments.dense
    sparse_request_only = [name for name in names(request_only) if name not in dense]
    config = configs.build(
        found, tables, sparse_request_only, groups, duplicate_keys, out_of_range, lookup_options
    )

    configs.add_placement(config, placement, mutable, usual_candidates)
    own = modules.tensors_of(module)
    optimizers.set_optimizers(config, found, own, fused_params, optimizer)

    source = StateDict(own) if checkpoint is None else open_checkpoint(checkpoint)
    aliases = {name: list(dict.fromkeys(t.key for t in tied)) for name, tied in tables.items()}
    prefix = find_tensors(config, source, checkpoint_prefix, aliases)
    for entry in config.tables:
        table = tables[entry.name][0]
        check_shape(table, own[table.key], source, entry.tensor)
    states = kept_states(config, keep_optimizer_state, optimizer_checkpoint, source, prefix)
    head = None
    if arguments is not None:
        rules.check(config)
        weights = None if checkpoint is None else (source, prefix)
        head = HeadExport(module, found, arguments, names(request_only), weights)
        if checkpoint is None:
            head.check_against_model()
        head.export(config, dense_default)
    live_modules = found if checkpoint is None else None
    return write_folder(config, source, Path(path), quantize, states, live_modules, head)


def export_checkpoint(
    checkpoint: Location | Mapping[str, Any],
    config: Location,
    path: Location,
    *,
    quantize: str | Mapping[str, str] | None = None,
    checkpoint_prefix: str | None = None,
    keep_optimizer_state: bool | Collection[str] = False,
    optimizer_checkpoint: Location | Mapping[str, Any] | None = None,
) -> Report:
    """Exports like `export`, from a model.pbtxt whose `tensor` fields are keys of `checkpoint`.

    A `format` on a float tensor is the format to convert it to. A `state_offset` says where the
    source's own rows have their optimizer state, which is dropped unless it is to be kept.
    """
    parsed, _ = rules.read_config(Path(config))
    if parsed.HasField("head"):
        raise ExportError(f"{config}: export it without the head, then add that to the folder")
    rules.check(parsed)
    source = open_checkpoint(checkpoint)
    prefix = find_tensors(parsed, source, checkpoint_prefix, {})
    states = kept_states(parsed, keep_optimizer_state, optimizer_checkpoint, source, prefix)
    return write_folder(parsed, source, Path(path), quantize, states)
