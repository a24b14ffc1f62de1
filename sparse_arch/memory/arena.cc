#include "sparse_arch/memory/arena.h"

#include <algorithm>

#include "sparse_arch/memory/poison.h"

namespace sparch {
namespace {

// Reset frees an arena that is larger than this, so that one huge request leaves no lasting cost.
constexpr size_t kMaxKeptBytes = size_t{64} << 20;

}  // namespace

void Arena::Reset() {
  if (blocks_.empty()) return;
  const size_t lines = lines_;
  const bool keep = lines * sizeof(Line) <= kMaxKeptBytes;
  if (keep && blocks_.size() == 1) {
    free_ = {blocks_[0].get(), lines};
    Poison(free_.data(), free_.size_bytes());
    return;
  }
  blocks_.clear();
  free_ = {};
  lines_ = 0;
  if (keep) AddBlock(lines);
}

std::byte* Arena::AllocateBytes(size_t bytes) {
  // This takes at least one line, so that even an empty buffer has an address.
  const size_t lines = bytes / sizeof(Line) + 1;
  if (lines > free_.size()) AddBlock(std::max(lines, lines_ / 2 + 1024));
  auto* start = reinterpret_cast<std::byte*>(free_.data());
  free_ = free_.subspan(lines);
  Unpoison(start, bytes);
  return start;
}

void Arena::AddBlock(size_t lines) {
  free_ = {blocks_.emplace_back(std::make_unique_for_overwrite<Line[]>(lines)).get(), lines};
  lines_ += lines;
  Poison(free_.data(), free_.size_bytes());
}

}  // namespace sparch
