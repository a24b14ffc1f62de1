"""seeds.py DIR: writes the fuzzers' model, and a folder of valid inputs for each."""

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save, save_file
from tritonclient.grpc import InferInput, InferRequestedOutput
from tritonclient.grpc.service_pb2 import ModelInferRequest

from sparch import ALL, Dense
from sparch._calls import predict

CONFIG = """format_version: 2
tables { name: "t" out_of_range: MODULO }
tables { name: "n" tensor: "t" dim: 1 }
tables { name: "q" format: INT4 dim: 5 id_map { ids { tensor: "ids" } rows { tensor: "ids" } } }
collections {
  name: "user" request_only: true
  lookups { feature: "a" table: "t" pooling: MEAN weighted: true padding_id: 0 key: "k" }
  lookups { feature: "s" table: "t" pooling: NONE max_length: 3 keep: KEEP_LAST padded: true }
}
collections {
  name: "candidate"
  lookups { feature: "b" table: "q" default_id: 1 key: "k" position_weights { tensor: "w" } }
  lookups { feature: "b" table: "t" pooling: NONE }
  lookups { feature: "b" table: "n" key: "one" }
}
groups { name: "g" keys: ["k", "k"] }
duplicate_keys: CONCAT
catalog { key: "id" columns { name: "b" } records { tensor: "items" } items: 3 cache_bytes: 500 }
"""
TENSORS = {
    "t": np.ones((4, 3), np.float16),
    "q": np.ones((4, 7), np.uint8),
    "ids": np.arange(4),
    "w": np.ones(4, np.float32),
    "items": np.array([7, 0, 2, 1, 3, 8, 0, 0, 9, 0, 1, 2], np.int32),
}


def native_requests():
    user = {"a": {"ids": [1, 2], "weights": [1, 2]}, "s": [3]}
    for outputs, groups, dtype in (((), None, "fp32"), (["k"], {"x": ["k", "k"]}, "bf16")):
        options = {"outputs": outputs, "groups": groups, "dtype": dtype, "version": 1}
        dense = {"d": Dense(np.zeros(2))}
        yield predict("m", user, {"b": [[1], []]} | dense, **options).request
    top = {"outputs": ["one"], "dtype": "fp16", "version": 1, "top_k": 2, "top_k_output": "one"}
    yield predict("m", None, {"b": [1, 2, 3]}, **top).request
    yield predict("m", user, {"id": [7, 9, 7]}).request
    yield predict("m", user, [{"id": 8}, {"id": 5, "b": [1]}]).request
    yield predict("m", user, ALL, exclude=[8], **top).request


def oip_requests():
    arrays = {f"{name}.values": np.array([1, 2]) for name in "asb"}
    arrays |= {f"{name}.lengths": np.array([2], np.int32) for name in "asb"}
    arrays |= {"a.weights": np.ones(2, np.float32), "candidates": np.array([1], np.int32)}
    kinds = {"int64": "INT64", "int32": "INT32", "float32": "FP32"}
    for form in ("raw", "typed", "shared"):
        message = ModelInferRequest(model_name="m", model_version="1", id="x")
        message.parameters["priority"].uint64_param = 2
        message.parameters["timeout"].int64_param = 5
        message.parameters["output_type"].string_param = "FP16"
        for name, array in arrays.items():
            tensor = InferInput(name, array.shape, kinds[array.dtype.name])
            if form == "shared" and name == "s.values":
                tensor.set_shared_memory("r", array.nbytes, 64)
            elif form == "typed":
                field = {"int32": "int", "int64": "int64", "float32": "fp32"}[array.dtype.name]
                getattr(tensor._get_tensor().contents, f"{field}_contents").extend(array.tolist())
            else:
                message.raw_input_contents.append(array.tobytes())
            message.inputs.append(tensor._get_tensor())
        if form == "shared":
            output = InferRequestedOutput("g")
            output.set_shared_memory("r", 1024, 1024)
            message.outputs.append(output._get_tensor())
            message.outputs.add(name="s.lengths")
            message.parameters["top_k"].int64_param = 1
            message.parameters["top_k_output"].string_param = "one"
        yield message.SerializeToString()


def main(root):
    (root / "model").mkdir(parents=True, exist_ok=True)
    (root / "model/model.pbtxt").write_text(CONFIG)
    save_file(TENSORS, root / "model/tables.safetensors")
    for name, inputs in {
        "config": [CONFIG.encode()],
        "native_request": native_requests(),
        "oip_request": oip_requests(),
        "safetensors": [save(TENSORS, {"note": "x"}), save({"e": np.ones((0, 2))})],
    }.items():
        (root / name).mkdir(exist_ok=True)
        for number, data in enumerate(inputs):
            (root / name / f"seed-{number}").write_bytes(data)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
