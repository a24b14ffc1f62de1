#include "kernels/reference.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace sparch::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Minifloat {
  int exponent_bits;
  int mantissa_bits;
  bool has_infinity = true;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }

  double Decode(uint32_t bits) const {
    const int exponent = static_cast<int>(bits >> mantissa_bits) & ((1 << exponent_bits) - 1);
    const double fraction = std::ldexp(bits & ((1U << mantissa_bits) - 1), -mantissa_bits);
    const double sign = (bits >> (exponent_bits + mantissa_bits) & 1) != 0 ? -1 : 1;
    if (has_infinity && exponent == (1 << exponent_bits) - 1) {
      return fraction == 0 ? sign * kInfinity : std::nan("");
    }
    if (exponent == 0) return sign * std::ldexp(fraction, 1 - bias());
    return sign * std::ldexp(1 + fraction, exponent - bias());
  }

  double Round(double value) const {
    if (value == 0 || !std::isfinite(value)) return value;
    const int last_place = std::max(std::ilogb(value), 1 - bias()) - mantissa_bits;
    const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
    return std::abs(rounded) < std::ldexp(2, bias()) ? rounded : std::copysign(kInfinity, value);
  }
};

constexpr Minifloat kFp32{8, 23};
constexpr Minifloat kFp16{5, 10};
constexpr Minifloat kBf16{8, 7};
constexpr Minifloat kFp8{4, 3, false};

Minifloat FloatOf(DataType type) {
  if (type == DataType::kFp32) return kFp32;
  return type == DataType::kFp16 ? kFp16 : kBf16;
}

// Returns element `index` of a little-endian array whose elements are `bits` wide.
uint32_t Field(const std::byte* data, size_t bits, size_t index) {
  uint64_t value = 0;
  std::memcpy(&value, data + index * bits / 8, (bits + 7) / 8);
  return static_cast<uint32_t>(value >> (index * bits % 8) & ((uint64_t{1} << bits) - 1));
}

struct Element {
  double scaled;
  double bias = 0;
};

Element Decode(RowFormat format, const std::byte* row, size_t column) {
  const uint32_t code = Field(row + HeaderBytes(format), ElementBits(format), column);
  switch (format) {
    case RowFormat::kFp32:
      return {kFp32.Decode(code)};
    case RowFormat::kFp16:
      return {kFp16.Decode(code)};
    case RowFormat::kBf16:
      return {kBf16.Decode(code)};
    case RowFormat::kFp8:
      return {kFp8.Decode(code)};
    default:
      return {code * kFp16.Decode(Field(row, 16, 0)), kFp16.Decode(Field(row, 16, 1))};
  }
}

}  // namespace

std::vector<Value> PoolBag(const TableView& table, const Bags& bags, uint32_t bag, bool mean) {
  const uint32_t begin = BagStart(bags, bag);
  const uint32_t length = BagLength(bags, bag);
  // This bounds the roundings that any term goes through. There is one addition per row, or two
  // with a bias, then two products and the mean's division.
  const double roundings = (HasScale(table.format) ? 2.0 : 1.0) * length + 3;
  const double divisor = mean ? std::max(length, 1U) : 1;

  std::vector<Value> values(table.dim);
  for (uint32_t i = begin; i < begin + length; ++i) {
    if (IdAt(bags, i) == kSkippedId) continue;
    const std::byte* row = table.rows + static_cast<size_t>(IdAt(bags, i)) * table.stride;
    const double weight = (bags.weights != nullptr ? bags.weights[i] : 1) / divisor;
    for (uint32_t column = 0; column < table.dim; ++column) {
      const Element element = Decode(table.format, row, column);
      const double magnitude = std::abs(element.scaled) + std::abs(element.bias);
      values[column].exact += weight * (element.scaled + element.bias);
      values[column].error += std::abs(weight) * magnitude * roundings * 0x1p-24;
    }
  }
  return values;
}

double ReadElement(const std::byte* data, DataType type, size_t index) {
  if (!IsInteger(type)) return FloatOf(type).Decode(Field(data, SizeOf(type) * 8, index));
  return static_cast<double>(IdAt({.ids = data, .id_type = type}, index));
}

bool Matches(double actual, Value expected, DataType type) {
  if (std::isnan(expected.exact)) return std::isnan(actual);
  if (IsInteger(type) || std::isinf(expected.exact)) return actual == expected.exact;
  const Minifloat format = FloatOf(type);
  return actual >= format.Round(expected.exact - expected.error) &&
         actual <= format.Round(expected.exact + expected.error);
}

}  // namespace sparch::reference
