#include "sparse_arch/memory/arena.h"

#include <algorithm>
#include <cstdint>

#include "sparse_arch/memory/out_of_memory.h"
#include "sparse_arch/memory/poison.h"

namespace sparch {
namespace {

// Small buffers share blocks, which double from the first size to the second.
constexpr size_t kFirstBlockBytes = size_t{32} << 10;
constexpr size_t kMaxBlockDoublings = 5;

}  // namespace

OutputAllocator& OrDefaultPool(OutputAllocator* memory) {
  // It is never destroyed, because static objects may hold arenas.
  static auto* const kPool = new BufferPool(SIZE_MAX, AllocatePages, size_t{64} << 20);
  return memory != nullptr ? *memory : *kPool;
}

void Arena::Reset() {
  for (const Lease& block : blocks_) Unpoison(block.bytes().data(), block.bytes().size());
  blocks_.clear();
  free_ = {};
}

std::byte* Arena::AllocateBytes(size_t bytes) {
  // This takes at least one line, so that even an empty buffer has an address.
  const size_t size = OutputAllocator::Aligned(std::max<size_t>(bytes, 1));
  const bool fits = size <= free_.size();
  const std::span<std::byte> block = fits ? free_ : AddBlock(size);
  if (fits || block.size() - size > free_.size()) free_ = block.subspan(size);
  Unpoison(block.data(), bytes);
  return block.data();
}

std::span<std::byte> Arena::AddBlock(size_t bytes) {
  const size_t least = kFirstBlockBytes << std::min(blocks_.size(), kMaxBlockDoublings);
  absl::StatusOr<Lease> lease = memory_->Allocate(std::max(bytes, least));
  if (!lease.ok()) throw OutOfMemory(lease.status());
  const std::span<std::byte> block = blocks_.emplace_back(*std::move(lease)).bytes();
  Poison(block.data(), block.size());
  return block;
}

}  // namespace sparch
