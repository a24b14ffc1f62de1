"""Calls through NVIDIA's stock client."""

import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype


def connect(target):
    return triton.InferenceServerClient(target, channel_args=[("grpc.enable_http_proxy", 0)])


def inputs(arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in arrays.items()
        if array is not None
    ]
