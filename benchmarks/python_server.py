"""python_server.py WORKLOAD SCALE: serves FBGEMM with grpcio, and prints its address."""

import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import torch
from bridge import Side
from fbgemm_peer import FbgemmSide, prepare, require_vector_kernels
from synthetic import Model

from sparch._protos import message


def delimited(field: int, size: int) -> bytes:
    """Returns the tag and length that precede a field's bytes on the wire."""
    start = [field << 3 | 2]
    while size > 127:
        start.append(size & 127 | 128)
        size >>= 7
    return bytes([*start, size])


class Service:
    """Trusts its requests, and copies each reply once, since grpcio takes only `bytes`."""

    def __init__(self, model: Model) -> None:
        self.sides = {
            name: FbgemmSide(tables, torch.device("cpu")) for name, tables in model.sides.items()
        }
        self.request, self.tensor = message("PredictRequest"), message("Tensor")
        self.tuned: set[str] = set()

    @torch.inference_mode()
    def predict(self, wire: bytes, _: Any) -> bytes:
        request = self.request.FromString(wire)
        parts: list[bytes | memoryview] = []
        for name, features in (
            ("user", request.request_features[0]),
            ("candidate", request.candidate_features[0]),
        ):
            lengths = torch.frombuffer(features.lengths, dtype=torch.int32)
            inputs = prepare(Side(lengths, torch.frombuffer(features.values, dtype=torch.int64)))
            if name not in self.tuned:
                self.sides[name].choose_fastest_regroup(inputs)
                self.tuned.add(name)
            rows = self.sides[name].lookup_and_regroup(inputs).numpy()
            head = self.tensor(name=name, type="TYPE_FP32", shape=rows.shape).SerializeToString()
            head += delimited(4, rows.nbytes)
            parts += [delimited(3, len(head) + rows.nbytes), head, rows.data]
        return b"".join(parts)


def main() -> None:
    require_vector_kernels()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
        service = Service(Model(sys.argv[1], float(sys.argv[2]), Path(scratch)))
    server = grpc.server(ThreadPoolExecutor(1))
    methods = {"Predict": grpc.unary_unary_rpc_method_handler(service.predict)}
    server.add_registered_method_handlers("sparch.v1.Inference", methods)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"127.0.0.1:{port}", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main()
