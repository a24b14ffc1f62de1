// Converting rows between formats, byte for byte as TorchRec and FBGEMM do.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/row_format.h"

namespace sparch {

// `format` is FP32, FP16 or BF16.
void DecodeFloatRow(RowFormat format, const std::byte* row, std::span<float> out);

// Writes RowBytes(format, values.size()) bytes. False if a value is not finite, or too large for
// the format; FP8 alone saturates instead, at 240.
bool EncodeRow(std::span<const float> values, RowFormat format, std::byte* out);

}  // namespace sparch
