"""A model with mutable tables, and updates for it."""

import re
import uuid

import numpy as np
from programs import sparch
from safetensors.numpy import save_file

ROWS = 64
EVERY_ROW = {"f": list(range(ROWS))}


def write_model(folder, value=0, settings="", rows=ROWS):
    """Feature "f" gives "out": 4 columns from FP32 "a", 6 from INT8 "b", and 2 from "fixed"."""
    folder.mkdir(parents=True)
    tables = {"a": np.full((rows, 4), value, np.float32), "b": np.zeros((rows, 10), np.uint8)}
    save_file(tables | {"fixed": np.ones((rows, 2), np.float32)}, folder / "tables.safetensors")
    (folder / "model.pbtxt").write_text(
        f"tables {{ name: 'a' mutable: true optimizer: ROWWISE_ADAGRAD {settings} }}"
        "tables { name: 'b' mutable: true format: INT8 dim: 6 } tables { name: 'fixed' }"
        "collections { name: 'c' lookups { feature: 'f' table: 'a' }"
        " lookups { feature: 'f' table: 'b' } lookups { feature: 'f' table: 'fixed' } }"
        "groups { name: 'out' keys: ['f@a', 'f@b', 'f@fixed'] } format_version: 1"
    )
    return folder


def filling(ids, value):
    """Sets those rows of both mutable tables. Whole numbers up to 2,048 are exact in both."""
    tensors = {}
    for name, dim in (("a", 4), ("b", 6)):
        tensors[f"{name}.ids"] = np.array(ids, np.int64)
        tensors[f"{name}.rows"] = np.full((len(ids), dim), value, np.float32)
    return tensors


def draft(folder, tensors, **metadata):
    path = folder.parent / f".{uuid.uuid4().hex}.safetensors"
    save_file(tensors, path, metadata or None)
    return path


def sequence_in(printed):
    return int(re.match(r"published update (\d+) ", printed)[1])


def publish(folder, tensors):
    return sequence_in(sparch("update", folder, draft(folder, tensors)))
