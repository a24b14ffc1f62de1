// The simulator's stand-in for CUDA's header.
#pragma once

#include "kernels/half.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
struct __half {
  uint16_t bits;
};

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline uint16_t __half_as_ushort(__half half) { return half.bits; }
inline float __half2float(__half half) { return sparch::Fp16ToFloat(half.bits); }
inline __half __float2half_rn(float value) { return {sparch::FloatToFp16(value)}; }
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
