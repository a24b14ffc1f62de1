// Selects bytes of a stored row, such as its weights, some of its columns, or its optimizer state.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>

#include "sparse_arch/tables/table_info.h"

namespace sparch {

// Two byte ranges, which are concatenated. The first holds a scale and bias, or is empty.
struct RowPart {
  struct Range {
    bool operator==(const Range&) const = default;

    size_t offset = 0;
    size_t size = 0;
  };

  static RowPart Bytes(size_t offset, size_t size) { return {{Range{}, {offset, size}}}; }

  // Selects `columns` as a valid row in the table's format. They must start on a byte boundary.
  static RowPart Of(const TableInfo& table, Columns columns) {
    const size_t header = HeaderBytes(table.format);
    const size_t size = RowBytes(table.format, columns.size());
    if (columns.begin == 0) return Bytes(0, size);
    return {{Range{0, header}, {RowBytes(table.format, columns.begin), size - header}}};
  }

  bool operator==(const RowPart&) const = default;
  size_t size() const { return ranges[0].size + ranges[1].size; }

  void Copy(const std::byte* row, std::byte* out) const {
    for (const Range& range : ranges) {
      std::memcpy(out, row + range.offset, range.size);
      out += range.size;
    }
  }

  std::array<Range, 2> ranges;
};

}  // namespace sparch
