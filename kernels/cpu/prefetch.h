// Pooling waits on memory, so each row is asked for long before it is read, one request for every
// row pooled. The pace matters: processors drop prefetches that come in a burst.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/pool_task.h"

namespace sparch::cpu {

inline constexpr size_t kCacheLine = 64;
inline constexpr uint32_t kMinPrefetchDepth = 32;
inline constexpr uint32_t kMaxPrefetchDepth = 256;

enum class Fetch : uint8_t {
  // Into the second-level cache, which can wait for more lines at once than the first can.
  kFar,
  // Into the first-level cache.
  kNear,
  kForWriting,
};

// Returns how many rows of this size to ask for ahead of the one that is read.
constexpr uint32_t PrefetchDepth(size_t row_bytes) {
  constexpr size_t kBytesInFlight = 16 << 10;
  const size_t rows = kBytesInFlight / (row_bytes + kCacheLine);
  return static_cast<uint32_t>(std::clamp<size_t>(rows, kMinPrefetchDepth, kMaxPrefetchDepth));
}

// True if `ids` reads will find nearly all of their rows in the core's own cache, where asking for
// them only takes the load ports' time.
constexpr bool StaysInCache(const TableView& table, size_t ids) {
  constexpr size_t kCacheBytes = 512 << 10;
  return table.num_rows > 0 && table.num_rows <= ids / 4 &&
         table.num_rows * table.stride <= kCacheBytes;
}

// Addresses are integers here, because a skipped id's row lies before the table.
inline uintptr_t RowAddress(const TableView& table, int64_t id) {
  return reinterpret_cast<uintptr_t>(table.rows) + static_cast<uintptr_t>(id) * table.stride;
}

[[gnu::always_inline]] inline const std::byte* BytesAt(uintptr_t address) {
  return reinterpret_cast<const std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

template <Fetch kHow>
[[gnu::always_inline]] inline void PrefetchLine(uintptr_t address) {
  __builtin_prefetch(BytesAt(address), kHow == Fetch::kForWriting, kHow == Fetch::kFar ? 2 : 3);
}

// Asks for every line of `size` bytes, wherever in a line they start.
template <Fetch kHow>
[[gnu::always_inline]] inline void Prefetch(uintptr_t address, size_t size) {
  for (size_t offset = 0; offset < size; offset += kCacheLine) PrefetchLine<kHow>(address + offset);
  PrefetchLine<kHow>(address + size - 1);
}

template <Fetch kHow, size_t kSize>
[[gnu::always_inline]] inline void Prefetch(uintptr_t address) {
#pragma GCC unroll 17
  for (size_t offset = 0; offset < kSize; offset += kCacheLine)
    PrefetchLine<kHow>(address + offset);
  PrefetchLine<kHow>(address + kSize - 1);
}

}  // namespace sparch::cpu
