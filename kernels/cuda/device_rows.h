// The layout of rows in device memory. Each row is aligned to 16 bytes, so that lanes can load 16
// at a time. Its codes come first, and any scale and bias follow them.
#pragma once

#include <cstddef>
#include <cstring>

#include "kernels/pool_task.h"

namespace sparch::cuda {

inline constexpr size_t kLoadBytes = 16;

constexpr size_t RoundUp(size_t size, size_t step) { return (size + step - 1) / step * step; }

constexpr size_t CodeBytes(RowFormat format, size_t dim) {
  return RowBytes(format, dim) - HeaderBytes(format);
}

constexpr size_t HeaderOffset(RowFormat format, size_t dim) {
  return RoundUp(CodeBytes(format, dim), 4);
}

constexpr size_t DeviceStride(RowFormat format, size_t dim) {
  return RoundUp(HeaderOffset(format, dim) + HeaderBytes(format), kLoadBytes);
}

// Writes the first `count` rows of `table`, which is in host memory, to `out` in this layout.
inline void CopyToDeviceLayout(const TableView& table, size_t count, std::byte* out) {
  const size_t header = HeaderBytes(table.format);
  const size_t codes = CodeBytes(table.format, table.dim);
  const size_t header_offset = HeaderOffset(table.format, table.dim);
  const size_t stride = DeviceStride(table.format, table.dim);
  for (size_t r = 0; r < count; ++r, out += stride) {
    const std::byte* row = table.rows + r * table.stride;
    std::memcpy(out, row + header, codes);
    std::memset(out + codes, 0, stride - codes);
    std::memcpy(out + header_offset, row, header);
  }
}

}  // namespace sparch::cuda
