#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "sparch/memory.h"
#include "sparse_arch/tables/row_store.h"

namespace sparch {

// Caches hot rows, and ids that have no row, in a fixed block of memory. Thread-safe.
//
// It is 8-way set-associative. A full set admits a key only if that key also missed recently, and
// evicts only a key that has not been used lately. So a scan, however long, evicts nothing.
class RowCache {
 public:
  // Returns the size of the largest cache that fits in `max_bytes`, or 0 if none does.
  static size_t Bytes(size_t max_bytes, size_t row_bytes);
  // Returns the size of a cache that holds `rows`.
  static size_t BytesFor(size_t rows, size_t row_bytes);

  // `bytes` is the size of `memory`, and must be a non-zero result of Bytes.
  RowCache(Memory memory, size_t bytes, size_t row_bytes);

  // Copies out the cached rows of `fetch`, and appends the positions of other keys to `misses`.
  void Find(const RowFetch& fetch, std::vector<uint32_t>& misses);
  // Offers the rows of a completed fetch for admission.
  void Offer(const RowFetch& fetch);

 private:
  struct Set;

  size_t SetOf(uint64_t hash) const;
  std::byte* Row(size_t set, int way) const;

  const Memory memory_;
  const size_t row_bytes_;
  const size_t num_sets_;
  Set* const sets_;
};

}  // namespace sparch
