#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

namespace sparch::simulator {

// The memory of all devices, and the pinned memory of the host. Not thread-safe.
class AddressSpace {
 public:
  static constexpr int kPinned = -1;

  // `owner` is a device or kPinned. A device's addresses are unreadable, and stand for bytes that
  // are kept elsewhere.
  void* Allocate(int owner, size_t bytes);
  // False unless `address` came from Allocate and is of that kind.
  bool Free(void* address, bool pinned);

  // The bytes behind [address, address + bytes), or null unless one allocation of `owner` has them.
  std::byte* Find(int owner, const void* address, size_t bytes);

  size_t used(int owner) { return used_[owner]; }

 private:
  struct Allocation {
    int owner;
    size_t bytes;
    std::byte* backing;
  };

  std::map<uintptr_t, Allocation> allocations_;
  std::map<int, size_t> used_;
};

}  // namespace sparch::simulator
