#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

namespace sparch {

// Scratch memory for one request at a time. After Reset it reuses what it has, so requests no
// larger than an earlier one allocate nothing. Not thread-safe.
class Arena {
 public:
  // The result is uninitialised, aligned to a cache line, and valid until Reset.
  template <typename T>
  std::span<T> Allocate(size_t count) {
    static_assert(std::is_trivially_copyable_v<T>);
    return {reinterpret_cast<T*>(AllocateBytes(count * sizeof(T))), count};
  }

  void Reset();

 private:
  struct alignas(64) Line {};

  std::byte* AllocateBytes(size_t bytes);
  void AddBlock(size_t lines);

  std::vector<std::unique_ptr<Line[]>> blocks_;
  std::span<Line> free_;  // The unused part of the last block.
  size_t lines_ = 0;      // The total size of all blocks.
};

}  // namespace sparch
