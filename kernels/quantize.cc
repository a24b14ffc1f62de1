#include "kernels/quantize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kernels/half.h"

namespace sparch {
namespace {

bool EncodeScaled(std::span<const float> values, RowFormat format, std::byte* out) {
  const size_t bits = ElementBits(format);
  const auto top = static_cast<float>((1 << bits) - 1);
  // The codes are computed from the rounded scale and bias, because a reader gets those.
  const float bias = Fp16ToFloat(FloatToFp16(std::ranges::min(values)));
  float scale = Fp16ToFloat(FloatToFp16((std::ranges::max(values) - bias) / top));
  if (!std::isfinite(bias) || !std::isfinite(scale)) return false;
  if (scale == 0) scale = 1;

  std::memset(out, 0, RowBytes(format, values.size()));
  const std::array header = {FloatToFp16(scale), FloatToFp16(bias)};
  std::memcpy(out, header.data(), sizeof(header));
  const float inverse = 1 / scale;
  for (size_t i = 0; i < values.size(); ++i) {
    const auto code =
        static_cast<unsigned>(std::clamp(std::nearbyint((values[i] - bias) * inverse), 0.0F, top));
    out[sizeof(header) + i * bits / 8] |= static_cast<std::byte>(code << (i * bits % 8));
  }
  return true;
}

std::byte EncodeFp8(float value) {
  const float magnitude = std::min(std::abs(value), 240.0F);
  // Subnormals share the smallest exponent. A mantissa that rounds up carries into the next.
  const int exponent = std::ilogb(std::max(magnitude, 0x1p-6F));
  const auto eighths = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 3 - exponent)));
  return static_cast<std::byte>(((exponent + 6) * 8 + eighths) | (std::signbit(value) ? 0x80 : 0));
}

}  // namespace

void DecodeFloatRow(RowFormat format, const std::byte* row, std::span<float> out) {
  if (format == RowFormat::kFp32) {
    std::memcpy(out.data(), row, out.size_bytes());
    return;
  }
  for (size_t i = 0; i < out.size(); ++i) {
    uint16_t half = 0;
    std::memcpy(&half, row + 2 * i, 2);
    out[i] = format == RowFormat::kFp16 ? Fp16ToFloat(half) : Bf16ToFloat(half);
  }
}

bool EncodeRow(std::span<const float> values, RowFormat format, std::byte* out) {
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) return false;
  if (HasScale(format)) return EncodeScaled(values, format, out);
  if (format == RowFormat::kFp32) {
    std::memcpy(out, values.data(), values.size_bytes());
  } else if (format == RowFormat::kFp8) {
    std::ranges::transform(values, out, EncodeFp8);
  } else {
    for (size_t i = 0; i < values.size(); ++i) {
      const bool fp16 = format == RowFormat::kFp16;
      const uint16_t half = fp16 ? FloatToFp16(values[i]) : FloatToBf16(values[i]);
      if (std::isinf(fp16 ? Fp16ToFloat(half) : Bf16ToFloat(half))) return false;
      std::memcpy(out + 2 * i, &half, 2);
    }
  }
  return true;
}

}  // namespace sparch
