"""The two ways to export."""

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from torch import nn

from sparch._export import config as configs
from sparch._export import modules
from sparch._export.cross_check import cross_check
from sparch._export.folder import Report, write_folder
from sparch._export.sources import Source, StateDict, find_key, open_checkpoint
from sparch._protos import message
from sparch._requests import names
from sparch.errors import ExportError

Location = str | os.PathLike[str]


def find_tensors(
    config: Any, source: Source, prefix: str | None, aliases: Mapping[str, list[str]]
) -> None:
    """Changes every tensor's name in `config` to its key in `source`."""
    for table in config.tables:
        table.tensor = find_key(
            source, aliases.get(table.name) or [table.tensor or table.name], prefix
        )
    maps = [table.id_map for table in config.tables if table.HasField("id_map")]
    lookups = [lookup for collection in config.collections for lookup in collection.lookups]
    vectors = [lookup.position_weights for lookup in lookups if lookup.HasField("position_weights")]
    for vector in [*vectors, *(m.ids for m in maps), *(m.rows for m in maps)]:
        vector.tensor = find_key(source, [vector.tensor], prefix)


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
) -> Report:
    """Writes the embedding collections inside `module` to a new model folder at `path`.

    Args:
        request_only: the features that belong to the request, not to each candidate.
        groups: keys by output name. By default those of the model's KTRegroupAsDict, if any.
        quantize: "int8", "int4", "int2", "fp8", "fp16", "bf16" or "fp32"; or a dict by table.
        checkpoint: where the weights are, if not in `module`, which may then be on the meta
            device: a state_dict, a file from torch.save, safetensors, or a distributed checkpoint.
        checkpoint_prefix: what precedes the module's own keys there, if that is ambiguous.
        duplicate_keys: "concat", "first" or "last", for a key that several collections produce.
        out_of_range: "reject", "skip", "row_zero" or "modulo"; or a dict by table.
        padding_id, default_id, max_length, keep: one value, or a dict by feature. `keep` is
            "first" or "last".
        padded: the sequence features to return as [bags, max_length, dim].
        features: the features that each nn.EmbeddingBag or nn.Embedding looks up, by its path. By
            default one, named as the module is.
        weighted: the features of nn.EmbeddingBags that come with per_sample_weights.
        exclude: paths of modules to leave out.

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
        "padded": dict.fromkeys(names(padded), True),
    }
    config = configs.build(
        found, tables, names(request_only), groups, duplicate_keys, out_of_range, lookup_options
    )

    source = (
        open_checkpoint(checkpoint)
        if checkpoint is not None
        else StateDict(modules.tensors_of(module))
    )
    aliases = {
        name: list(dict.fromkeys(table.key for table in tied)) for name, tied in tables.items()
    }
    find_tensors(config, source, checkpoint_prefix, aliases)
    for entry in config.tables:
        table, spec = tables[entry.name][0], source.spec(entry.tensor)
        if spec.shape[:1] != (table.rows,) or (
            spec.dtype.is_floating_point and spec.shape[1:] != (table.dim,)
        ):
            raise ExportError(
                f"table {table.name!r} is {table.rows} x {table.dim}, "
                f"but {entry.tensor} is {spec.shape}"
            )
    check = functools.partial(cross_check, found) if checkpoint is None else None
    return write_folder(config, source, Path(path), quantize, check)


def export_checkpoint(
    checkpoint: Location | Mapping[str, Any],
    config: Location,
    path: Location,
    *,
    quantize: str | Mapping[str, str] | None = None,
    checkpoint_prefix: str | None = None,
) -> Report:
    """As `export`, but from a model.pbtxt whose `tensor` fields are keys of `checkpoint`.

    A `format` on a float tensor is the format to convert it to.
    """
    try:
        text = Path(config).read_text(encoding="utf-8-sig")
        parsed = text_format.Parse(text, message("ModelConfig")())
    except UnicodeDecodeError:
        raise ExportError(f"{config}: save it as UTF-8 text") from None
    except (OSError, text_format.ParseError) as error:
        raise ExportError(f"{config}: {error}") from None
    source = open_checkpoint(checkpoint)
    find_tensors(parsed, source, checkpoint_prefix, {})
    return write_folder(parsed, source, Path(path), quantize)
