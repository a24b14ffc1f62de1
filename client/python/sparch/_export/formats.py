"""Encodes rows. Quantising gives TorchRec's bytes, but needs no FBGEMM and takes any dim."""

import torch

FLOATS = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}
SCALED = {"INT8": 8, "INT4": 4, "INT2": 2}
NAMES = [*FLOATS, "FP8", *SCALED]
HEADER_BYTES = 4


def row_bytes(name: str, dim: int) -> int:
    if name in SCALED:
        return HEADER_BYTES + (dim * SCALED[name] + 7) // 8
    return dim * (FLOATS[name].itemsize if name in FLOATS else 1)


def state_offset(name: str, dim: int) -> int:
    """Returns the byte at which optimizer state starts. FBGEMM pads float rows to four elements."""
    unit = 4 * (FLOATS[name].itemsize if name in FLOATS else 1)
    return -(-row_bytes(name, dim) // unit) * unit


def encode(rows: torch.Tensor, name: str) -> torch.Tensor:
    """Converts float32 rows to bytes. A value too large for the format decodes as not finite."""
    if name in FLOATS:
        return rows.to(FLOATS[name]).contiguous().view(torch.uint8)
    if name == "FP8":
        return rows.clamp(-240, 240).to(torch.float8_e4m3fn).view(torch.uint8)
    bits = SCALED[name]
    bias = rows.amin(1, keepdim=True).half()
    scale = ((rows.amax(1, keepdim=True) - bias.float()) / torch.tensor([2.0**bits - 1])).half()
    scale[scale == 0] = 1
    codes = ((rows - bias.float()) * scale.float().reciprocal()).round().clamp(0, 2**bits - 1)
    codes = torch.nn.functional.pad(codes.to(torch.uint8), (0, -rows.shape[1] % (8 // bits)))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
    packed = (codes.view(len(rows), -1, len(shifts)) << shifts).sum(2, dtype=torch.uint8)
    return torch.cat([scale.view(torch.uint8), bias.view(torch.uint8), packed], 1)


def scale_and_bias(packed: torch.Tensor) -> torch.Tensor:
    return packed[:, :HEADER_BYTES].reshape(-1).clone().view(torch.float16).view(-1, 2).float()


def decode(packed: torch.Tensor, name: str, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns float32 rows, and the magnitude of each value's terms, which bounds its rounding."""
    if name in SCALED:
        bits, header = SCALED[name], scale_and_bias(packed)
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
        codes = (packed[:, HEADER_BYTES:, None] >> shifts & 2**bits - 1).flatten(1)[:, :dim]
        scaled = codes.float() * header[:, :1]
        return scaled + header[:, 1:], scaled.abs() + header[:, 1:].abs()
    if name == "FP8":
        # These bits as fp16 are 1/256 of the value. In PyTorch's own type, 480 is a NaN.
        wide = packed.to(torch.int16)
        rows = ((wide & 0x80) << 8 | (wide & 0x7F) << 7).view(torch.float16).float() * 256
    else:
        rows = packed.reshape(-1).clone().view(FLOATS[name]).view(len(packed), dim).float()
    return rows, rows.abs()
