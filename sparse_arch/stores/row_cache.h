#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "sparch/memory.h"
#include "sparse_arch/tables/row_store.h"

namespace sparch {

// Hot rows in a fixed block of memory, and which ids have none. Thread-safe.
//
// Keys hash to sets of eight. Once a set is full, a key gets in only if it was also missed a short
// while ago, and only in place of one that has not been used lately. So a scan, which asks for
// each key once, displaces nothing however long it is.
class RowCache {
 public:
  // The memory that a cache takes if it may have `most`. 0 if that is too little for one.
  static size_t Bytes(size_t most, size_t row_bytes);
  // The memory that has a place for `rows`.
  static size_t BytesFor(size_t rows, size_t row_bytes);

  // `memory` has `bytes`, which is a result of Bytes, and not 0.
  RowCache(Memory memory, size_t bytes, size_t row_bytes);

  // Answers what it can of `fetch`, and lists the positions of the other keys.
  void Find(const RowFetch& fetch, std::vector<uint32_t>& misses);
  // Shows it the answers to a fetch of misses.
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
