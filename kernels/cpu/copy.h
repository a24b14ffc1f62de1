#pragma once

#include <cstddef>
#include <span>

#include "sparch/data_type.h"

namespace sparch::cpu {

// Copies `values` to `out` as fp32, fp16 or bf16, rounding exactly as the pooling kernel does.
// Meanwhile it prefetches as many values from `next`, unless that is null.
void CopyFloats(std::span<const float> values, DataType type, std::byte* out,
                const float* next = nullptr);

}  // namespace sparch::cpu
