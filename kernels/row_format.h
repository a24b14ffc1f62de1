// How a table's row is laid out in bytes. The packed formats are FBGEMM's.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sparch {

enum class RowFormat : uint8_t {
  kFp32,
  kFp16,
  kBf16,
  kFp8,  // 4 exponent bits with bias 7, 3 mantissa bits; no infinity and no NaN
  // An fp16 scale, an fp16 bias, then unsigned codes, lowest bits first: code * scale + bias.
  kInt8,
  kInt4,
  kInt2,
};

constexpr bool HasScale(RowFormat format) { return format >= RowFormat::kInt8; }

// Returns true for the formats that training uses, and that can be quantised.
constexpr bool IsFloat(RowFormat format) { return format <= RowFormat::kBf16; }

// Returns the size of the scale and bias that precede a row's first element.
constexpr size_t HeaderBytes(RowFormat format) { return HasScale(format) ? 4 : 0; }

constexpr size_t ElementBits(RowFormat format) {
  switch (format) {
    case RowFormat::kFp32:
      return 32;
    case RowFormat::kFp16:
    case RowFormat::kBf16:
      return 16;
    case RowFormat::kFp8:
    case RowFormat::kInt8:
      return 8;
    case RowFormat::kInt4:
      return 4;
    case RowFormat::kInt2:
      break;
  }
  return 2;
}

constexpr uint32_t ColumnsPerByte(RowFormat format) {
  return ElementBits(format) < 8 ? static_cast<uint32_t>(8 / ElementBits(format)) : 1;
}

// Returns the size of a row without padding.
constexpr size_t RowBytes(RowFormat format, size_t dim) {
  return HeaderBytes(format) + (dim * ElementBits(format) + 7) / 8;
}

}  // namespace sparch
