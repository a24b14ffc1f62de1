// Converts rows between formats, with exactly the bytes that TorchRec and FBGEMM produce.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/row_format.h"

namespace sparch {

// `format` must be FP32, FP16 or BF16.
void DecodeFloatRow(RowFormat format, const std::byte* row, std::span<float> out);

// Writes RowBytes(format, values.size()) bytes. Returns false if a value is not finite, or is too
// large for the format. FP8 instead saturates at 240.
bool EncodeRow(std::span<const float> values, RowFormat format, std::byte* out);

}  // namespace sparch
