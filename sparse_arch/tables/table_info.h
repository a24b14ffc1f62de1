#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "kernels/row_format.h"

namespace sparch {

// What an id outside the table means.
enum class OutOfRange : uint8_t { kReject, kSkip, kRowZero, kModulo };

// The row of `id` under kModulo.
constexpr int64_t Remainder(int64_t id, int64_t rows) {
  const int64_t remainder = id % rows;
  return remainder < 0 ? remainder + rows : remainder;
}

// Everything about a table but its rows.
struct TableInfo {
  size_t bytes() const { return static_cast<size_t>(rows) * stride; }

  std::string name;
  RowFormat format = RowFormat::kFp32;
  int64_t rows = 0;
  uint32_t dim = 0;
  size_t stride = 0;  // bytes per row in its file
  OutOfRange out_of_range = OutOfRange::kReject;
};

}  // namespace sparch
