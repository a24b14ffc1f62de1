// Turns the ids of consecutive tasks into one list of row addresses. The pooling loop can then
// prefetch a fixed distance ahead, with no special case for a new bag, table or id type.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/share.h"

namespace sparch::cpu {

// Some consecutive rows of the list. `depth` more entries can be read after the last.
struct Rows {
  Rows From(size_t index) const { return {addresses + index, sizes + index, depth}; }

  const uintptr_t* addresses;
  // How many bytes of each row to prefetch. It is 0 for the rows of a table that stays in cache.
  const uint32_t* sizes;
  size_t depth;
};

// Only a window of the list exists at a time, so that it stays in the first-level cache.
class RowList {
 public:
  static constexpr uint32_t kMaxTaken = 1024;

  RowList(const Part& part, bool allow_direct);

  // The list leaves out the rows of a direct task. Its table stays in cache, where listing the rows
  // would take a third as long as pooling them.
  bool IsDirect(size_t index) const;

  // Returns the next `count` rows, at most kMaxTaken. They are valid until the next call.
  Rows Take(uint32_t count);

  // Goes back or forward to the first row of a bag of the part's task `index`.
  void Seek(size_t index, uint32_t bag);

 private:
  static constexpr size_t kCapacity = kMaxTaken + kMaxPrefetchDepth;

  void StartTask(size_t index, uint32_t bag);
  // Lists rows until the window has `size` entries.
  void Fill(size_t size);

  const Part part_;
  const bool allow_direct_;
  const size_t depth_;
  // These say which ids of which task are listed next.
  size_t task_ = 0;
  uint32_t next_id_ = 0;
  uint32_t end_id_ = 0;
  uint32_t row_size_ = 0;

  size_t taken_ = 0;
  size_t filled_ = 0;
  std::array<uintptr_t, kCapacity> addresses_;
  std::array<uint32_t, kCapacity> sizes_;
};

}  // namespace sparch::cpu
