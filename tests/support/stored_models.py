"""A model whose rows carry optimizer state, for the tests of stores and of the planner."""

import json

import numpy as np
from programs import sparch
from safetensors.numpy import save_file

DIM = 8


def weights_of(rows):
    return np.asarray(rows, np.float32)[:, None] * 10 + np.arange(DIM, dtype=np.float32)


def write_model(folder, settings="", rows=1000, ids=None, lookup=""):
    """Feature "f" reads table "t": row r is 10 r + column, then the negative of that as state."""
    folder.mkdir(parents=True)
    weights = weights_of(range(rows))
    tensors = {"t": np.hstack([weights, -weights]), "small": np.ones((4, 2), np.float32)}
    if ids is not None:
        tensors |= {"ids": np.array(ids, np.int64), "rows": np.arange(len(ids), dtype=np.int64)}
    save_file(tensors, folder / "tables.safetensors")
    if ids is not None and "id_map" not in settings:
        settings += " id_map { ids { tensor: 'ids' } rows { tensor: 'rows' } }"
    (folder / "model.pbtxt").write_text(
        f"tables {{ name: 't' dim: {DIM} optimizer: ADAGRAD state_offset: {4 * DIM} {settings} }}\n"
        "tables { name: 'small' }\n"
        f"collections {{ name: 'c' lookups {{ feature: 'f' table: 't' {lookup} }}\n"
        "  lookups { feature: 'g' table: 'small' } }\n"
        "format_version: 1\n"
    )
    return folder


def request_for(ids):
    return {"candidates": [{"f": id_, "g": 0} for id_ in ids]}


def plan(folder, *flags):
    printed = json.loads(sparch("plan", folder, "--json", *flags))
    for kind in ("tables", "devices"):
        printed[kind] = {entry["name"]: entry for entry in printed[kind]}
    return printed


def rows(folder, *flags, table="t"):
    return [
        json.loads(line) for line in sparch("rows", folder, "--table", table, *flags).splitlines()
    ]
