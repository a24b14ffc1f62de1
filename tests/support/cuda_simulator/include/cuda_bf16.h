// The simulator's stand-in for CUDA's header.
#pragma once

#include "kernels/half.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
struct __nv_bfloat16 {
  uint16_t bits;
};

inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 half) { return half.bits; }
inline __nv_bfloat16 __float2bfloat16_rn(float value) { return {sparch::FloatToBf16(value)}; }
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
