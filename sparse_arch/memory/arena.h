#pragma once

#include <cstddef>
#include <span>
#include <type_traits>
#include <vector>

#include "sparch/memory.h"

namespace sparch {

// Returns the process's own pool, which has no cap, unless `memory` is set.
OutputAllocator& OrDefaultPool(OutputAllocator* memory);

// Scratch memory for one request at a time. It leases blocks from a pool, and Reset returns them,
// so an idle arena holds nothing. Not thread-safe.
class Arena {
 public:
  Arena() : Arena(nullptr) {}
  // `memory` may be null, and must outlive the arena.
  explicit Arena(OutputAllocator* memory) : memory_(&OrDefaultPool(memory)) {}
  Arena(Arena&&) = default;
  ~Arena() { Reset(); }

  // The result is uninitialised, aligned to a cache line, and valid until Reset. It throws
  // OutOfMemory if the pool has no room.
  template <typename T>
  std::span<T> Allocate(size_t count) {
    static_assert(std::is_trivially_copyable_v<T>);
    return {reinterpret_cast<T*>(AllocateBytes(count * sizeof(T))), count};
  }

  void Reset();

 private:
  std::byte* AllocateBytes(size_t bytes);
  std::span<std::byte> AddBlock(size_t bytes);

  OutputAllocator* memory_;
  std::vector<Lease> blocks_;
  std::span<std::byte> free_;  // The unused end of one block.
};

}  // namespace sparch
