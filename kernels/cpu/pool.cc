// Cuts tasks into tiles, and picks the loop that was compiled for each.
#include "kernels/cpu/pool.h"

#include <algorithm>
#include <bit>

#include "kernels/cpu/prefetch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/pool.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/cpu/pool-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparch::cpu::HWY_NAMESPACE {
namespace {

// A row wider than the registers takes several passes. They cover about this many ids each, so
// that the pieces of a row are read close together.
constexpr uint32_t kIdsPerPass = 32;

template <RowFormat kFormat, typename Id, bool kWeighted, size_t kVectors = kMaxVectors>
HWY_INLINE void PoolColumns(const PoolTask& task, Tile tile, size_t vectors) {
  for (; tile.first_vector + kVectors <= vectors; tile.first_vector += kVectors) {
    PoolTile<kFormat, kVectors, Id, kWeighted>(task, tile);
  }
  if constexpr (kVectors > 1)
    PoolColumns<kFormat, Id, kWeighted, kVectors / 2>(task, tile, vectors);
}

template <RowFormat kFormat, typename Id, bool kWeighted>
void PoolPasses(const PoolTask& task, uint32_t begin, uint32_t end) {
  const size_t vectors = (task.table.dim + kLanes - 1) / kLanes;
  const bool one_pass = vectors <= kMaxVectors && std::has_single_bit(vectors);
  const uint32_t depth = PrefetchDepth(task.table);
  while (begin < end) {
    uint32_t stop = one_pass ? end : begin + 1;
    while (stop < end && BagStart(task.bags, stop) - BagStart(task.bags, begin) < kIdsPerPass) {
      ++stop;
    }
    PoolColumns<kFormat, Id, kWeighted>(task, {begin, stop, 0, depth}, vectors);
    begin = stop;
  }
}

template <RowFormat kFormat>
void PoolFormat(const PoolTask& task, uint32_t begin, uint32_t end) {
  const bool weighted = task.bags.weights != nullptr;
  if (task.bags.id_type == DataType::kInt64) {
    (weighted ? PoolPasses<kFormat, int64_t, true>
              : PoolPasses<kFormat, int64_t, false>)(task, begin, end);
  } else {
    (weighted ? PoolPasses<kFormat, int32_t, true>
              : PoolPasses<kFormat, int32_t, false>)(task, begin, end);
  }
}

}  // namespace

void PoolBags(const PoolTask& task, uint32_t begin, uint32_t end) {
  // In RowFormat's order.
  static constexpr void (*kByFormat[])(const PoolTask&, uint32_t, uint32_t) = {
      PoolFormat<RowFormat::kFp32>, PoolFormat<RowFormat::kFp16>, PoolFormat<RowFormat::kBf16>,
      PoolFormat<RowFormat::kFp8>,  PoolFormat<RowFormat::kInt8>, PoolFormat<RowFormat::kInt4>,
      PoolFormat<RowFormat::kInt2>};
  kByFormat[static_cast<size_t>(task.table.format)](task, begin, end);
}

}  // namespace sparch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparch::cpu {
namespace {

HWY_EXPORT(PoolBags);

// The bags of one task that fall to a share.
class Slice {
 public:
  Slice(std::span<const PoolTask> tasks, size_t index, Share share) : task_(tasks[index]) {
    // Tasks with fewer bags than shares, as request-only ones are, would all fall to the same one.
    const uint64_t bags = task_.bags.num_bags;
    const uint64_t part = bags < share.count ? (share.index + index) % share.count : share.index;
    begin_ = static_cast<uint32_t>(bags * part / share.count);
    end_ = static_cast<uint32_t>(bags * (part + 1) / share.count);
  }

  // The size of the head: the first rows, which the pooling loop starts too late to ask for.
  size_t HeadBytes() const { return HeadRows() * std::max(RowSize(), kCacheLine); }

  void PrefetchHead() const {
    const uint32_t first = BagStart(task_.bags, begin_);
    for (uint32_t i = first, end = first + HeadRows(); i < end; ++i) {
      Prefetch(RowAddress(task_.table, IdAt(task_.bags, i)), RowSize());
    }
  }

  void Pool() const { HWY_DYNAMIC_DISPATCH(PoolBags)(task_, begin_, end_); }

 private:
  size_t RowSize() const { return RowBytes(task_.table.format, task_.table.dim); }

  uint32_t HeadRows() const {
    return std::min(BagStart(task_.bags, end_) - BagStart(task_.bags, begin_),
                    PrefetchDepth(task_.table));
  }

  const PoolTask& task_;
  uint32_t begin_;
  uint32_t end_;
};

}  // namespace

void Pool(std::span<const PoolTask> tasks, Share share) {
  size_t next = 0;   // the first task whose head is not yet asked for
  size_t ahead = 0;  // bytes asked for in the heads of this task and later ones
  for (size_t index = 0; index < tasks.size(); ++index) {
    const Slice slice(tasks, index, share);
    const size_t own = slice.HeadBytes();
    while (next < tasks.size() && ahead < own + kPrefetchBytes / 2) {
      const Slice later(tasks, next++, share);
      later.PrefetchHead();
      ahead += later.HeadBytes();
    }
    ahead -= own;
    slice.Pool();
  }
}

}  // namespace sparch::cpu
#endif
