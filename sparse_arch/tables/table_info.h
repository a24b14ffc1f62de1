#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "kernels/pool_task.h"

namespace sparch {

// What an id outside the table means.
enum class OutOfRange : uint8_t { kReject, kSkip, kRowZero, kModulo };

// Everything about a table but its rows.
struct TableInfo {
  size_t bytes() const { return static_cast<size_t>(rows) * stride; }

  // Of these rows as their file has them, at `address`.
  TableView ViewAt(const std::byte* address) const {
    return {address, stride, dim, format, false, static_cast<size_t>(rows)};
  }

  std::string name;
  RowFormat format = RowFormat::kFp32;
  int64_t rows = 0;
  uint32_t dim = 0;
  size_t stride = 0;  // bytes per row in its file
  OutOfRange out_of_range = OutOfRange::kReject;
  bool has_id_map = false;
  std::optional<int64_t> unknown_row;  // for ids that the map lacks
};

// The row for an id that is outside the table or its id map, or kSkippedId if it has none.
constexpr int64_t StandIn(int64_t id, const TableInfo& table) {
  if (table.unknown_row) return *table.unknown_row;
  if (table.out_of_range == OutOfRange::kModulo) {
    const int64_t remainder = id % table.rows;
    return remainder < 0 ? remainder + table.rows : remainder;
  }
  return table.out_of_range == OutOfRange::kRowZero && id != -1 ? 0 : kSkippedId;
}

}  // namespace sparch
