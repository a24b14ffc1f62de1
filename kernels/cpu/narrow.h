#pragma once

#include <cstdint>
#include <span>

#include "sparch/data_type.h"

namespace sparch::cpu {

// Converts to fp16 or bf16, exactly as the pooling kernel does.
void Narrow(std::span<const float> values, DataType type, uint16_t* out);

}  // namespace sparch::cpu
