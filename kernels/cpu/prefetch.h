// Pooling waits on memory, so each row is asked for long before it is read, one request for every
// row pooled. The pace matters: processors drop prefetches that come in a burst.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/pool_task.h"

namespace sparch::cpu {

inline constexpr size_t kCacheLine = 64;
inline constexpr uint32_t kMaxPrefetchDepth = 256;

// How many rows ahead to ask.
constexpr uint32_t PrefetchDepth(const TableView& table) {
  constexpr size_t kBytesInFlight = 16 << 10;
  const size_t rows = kBytesInFlight / (RowBytes(table.format, table.dim) + kCacheLine);
  return static_cast<uint32_t>(std::clamp<size_t>(rows, 4, kMaxPrefetchDepth));
}

// True if `ids` reads will find nearly all of their rows in the core's own cache, where asking for
// them only takes the load ports' time.
constexpr bool StaysInCache(const TableView& table, size_t ids) {
  constexpr size_t kCacheBytes = 512 << 10;
  return table.num_rows > 0 && table.num_rows <= ids / 4 &&
         table.num_rows * table.stride <= kCacheBytes;
}

// Addresses are integers here, because a skipped id's row lies before the table.
struct Extent {
  uintptr_t address;
  size_t size;
};

inline uintptr_t RowAddress(const TableView& table, int64_t id) {
  return reinterpret_cast<uintptr_t>(table.rows) + static_cast<uintptr_t>(id) * table.stride;
}

[[gnu::always_inline]] inline void PrefetchLine(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
}

// Asks for every line of an extent, wherever in a line it starts.
template <size_t kSize>
[[gnu::always_inline]] inline void Prefetch(uintptr_t address) {
#pragma GCC unroll 17
  for (size_t offset = 0; offset < kSize; offset += kCacheLine) PrefetchLine(address + offset);
  PrefetchLine(address + kSize - 1);
}

[[gnu::always_inline]] inline void Prefetch(Extent extent) {
  for (size_t offset = 0; offset < extent.size; offset += kCacheLine) {
    PrefetchLine(extent.address + offset);
  }
  PrefetchLine(extent.address + extent.size - 1);
}

}  // namespace sparch::cpu
