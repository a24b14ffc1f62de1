// Exact scalar conversions between fp32 and the 16-bit floats. Narrowing rounds to nearest even,
// overflows to infinity and keeps NaN.
#pragma once

#include <bit>
#include <cstdint>

namespace sparch {

inline float Fp16ToFloat(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16;
  const uint32_t magnitude = half & 0x7FFFU;
  if (magnitude < 0x400) {
    const float subnormal = static_cast<float>(magnitude) * 0x1p-24F;
    return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(subnormal));
  }
  const uint32_t rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  return std::bit_cast<float>(sign | ((magnitude << 13) + (rebias << 23)));
}

inline uint16_t FloatToFp16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFFU;
  const auto absolute = std::bit_cast<float>(magnitude);
  uint32_t half = 0x7E00;
  if (absolute < 0x1p-14F) {
    // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the adder does the rounding.
    half = std::bit_cast<uint32_t>(absolute + 0.5F) - std::bit_cast<uint32_t>(0.5F);
  } else if (absolute < 65520.0F) {
    half = (magnitude - ((127 - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  } else if (magnitude <= 0x7F800000) {
    half = 0x7C00;
  }
  return static_cast<uint16_t>((bits >> 16 & 0x8000) | half);
}

inline float Bf16ToFloat(uint16_t half) { return std::bit_cast<float>(uint32_t{half} << 16); }

inline uint16_t FloatToBf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return 0x7FC0;
  return static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

}  // namespace sparch
