#include "tests/support/cuda_simulator/memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <new>

namespace sparch::simulator {
namespace {

// CUDA's.
constexpr std::align_val_t kAlignment{256};
// Between allocations, so that running off one never lands in the next.
constexpr size_t kGap = size_t{1} << 20;

}  // namespace

void* AddressSpace::Allocate(int owner, size_t bytes) {
  auto* backing = static_cast<std::byte*>(operator new(bytes, kAlignment));
  std::memset(backing, 0xFF, bytes);
  void* address = backing;
  if (owner != kPinned) {
    address = mmap(nullptr, bytes + kGap, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) std::abort();
  }
  allocations_[reinterpret_cast<uintptr_t>(address)] = {owner, bytes, backing};
  used_[owner] += bytes;
  return address;
}

bool AddressSpace::Free(void* address, bool pinned) {
  const auto found = allocations_.find(reinterpret_cast<uintptr_t>(address));
  if (found == allocations_.end() || (found->second.owner == kPinned) != pinned) return false;
  const Allocation& allocation = found->second;
  if (!pinned) munmap(address, allocation.bytes + kGap);
  operator delete(allocation.backing, kAlignment);
  used_[allocation.owner] -= allocation.bytes;
  allocations_.erase(found);
  return true;
}

std::byte* AddressSpace::Find(int owner, const void* address, size_t bytes) {
  const auto at = reinterpret_cast<uintptr_t>(address);
  auto found = allocations_.upper_bound(at);
  if (found == allocations_.begin()) return nullptr;
  const auto& [start, allocation] = *--found;
  const bool inside = bytes <= allocation.bytes && at - start <= allocation.bytes - bytes;
  return allocation.owner == owner && inside ? allocation.backing + (at - start) : nullptr;
}

}  // namespace sparch::simulator
