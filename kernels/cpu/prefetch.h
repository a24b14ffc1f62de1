// Pooling waits on memory, so rows are asked for long before they are read: by the pooling loop
// within a task, and by Pool for the first rows of the tasks to come.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/pool_task.h"

namespace sparch::cpu {

inline constexpr size_t kCacheLine = 64;

// How much is asked for ahead of the row being read.
inline constexpr size_t kPrefetchBytes = 8192;

// The same in rows.
constexpr uint32_t PrefetchDepth(const TableView& table) {
  const size_t row_bytes = std::max(RowBytes(table.format, table.dim), kCacheLine);
  return static_cast<uint32_t>(std::max<size_t>(kPrefetchBytes / row_bytes, 4));
}

// Addresses are integers here, because a skipped id's row lies before the table.
inline uintptr_t RowAddress(const TableView& table, int64_t id) {
  return reinterpret_cast<uintptr_t>(table.rows) + static_cast<uintptr_t>(id) * table.stride;
}

// Asks for every line of [address, address + size), wherever in a line that starts.
[[gnu::always_inline]] inline void Prefetch(uintptr_t address, size_t size) {
  const auto line = [](uintptr_t at) __attribute__((always_inline)) {
    __builtin_prefetch(reinterpret_cast<const void*>(at));  // NOLINT(performance-no-int-to-ptr)
  };
#pragma GCC unroll 17
  for (size_t offset = 0; offset < size; offset += kCacheLine) line(address + offset);
  line(address + size - 1);
}

}  // namespace sparch::cpu
