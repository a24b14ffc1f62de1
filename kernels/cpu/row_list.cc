#include "kernels/cpu/row_list.h"

#include <algorithm>

#include "kernels/cpu/scan.h"

namespace sparch::cpu {
namespace {

size_t AverageRowBytes(std::span<const PoolTask> tasks) {
  uint64_t ids = 1;
  uint64_t bytes = 0;
  for (const PoolTask& task : tasks) {
    ids += task.bags.num_ids;
    bytes += task.bags.num_ids * RowBytes(task.table.format, task.table.dim);
  }
  return bytes / ids;
}

}  // namespace

RowList::RowList(const Part& part, bool allow_direct)
    : part_(part), allow_direct_(allow_direct), depth_(PrefetchDepth(AverageRowBytes(part.tasks))) {
  Seek(0, part.begin_bag);
}

bool RowList::IsDirect(size_t index) const {
  // A direct task is not interrupted, and this much takes about 15 ms at most.
  constexpr uint64_t kMaxCost = 64 << 20;
  const PoolTask& task = part_.tasks[index];
  const uint32_t begin = part_.BeginBag(index);
  const uint32_t end = part_.EndBag(index);
  return allow_direct_ && task.bags.id_type == DataType::kInt64 && task.bags.weights == nullptr &&
         StaysInCache(task.table, BagStart(task.bags, end) - BagStart(task.bags, begin)) &&
         Cost(task, begin, end) <= kMaxCost;
}

Rows RowList::Take(uint32_t count) {
  if (taken_ + count + depth_ > kCapacity) {
    std::copy_n(&addresses_[taken_], depth_, addresses_.begin());
    std::copy_n(&sizes_[taken_], depth_, sizes_.begin());
    taken_ = 0;
    filled_ = depth_;
  }
  const Rows rows{&addresses_[taken_], &sizes_[taken_], depth_};
  taken_ += count;
  Fill(taken_ + depth_);
  return rows;
}

void RowList::Seek(size_t index, uint32_t bag) {
  StartTask(index, bag);
  taken_ = filled_ = 0;
  Fill(depth_);
  // No earlier row asks for these. The processor finds the rest of a wide row by itself.
  for (size_t i = 0; i < depth_; ++i) {
    if (sizes_[i] > 0) Prefetch<Fetch::kFar>(addresses_[i], std::min(sizes_[i], 512U));
  }
}

void RowList::StartTask(size_t index, uint32_t bag) {
  const PoolTask& task = part_.tasks[index];
  task_ = index;
  next_id_ = BagStart(task.bags, bag);
  end_id_ = IsDirect(index) ? next_id_ : BagStart(task.bags, part_.EndBag(index));
  row_size_ = StaysInCache(task.table, end_id_ - next_id_)
                  ? 0
                  : static_cast<uint32_t>(RowBytes(task.table.format, task.table.dim));
}

void RowList::Fill(size_t size) {
  while (filled_ < size) {
    if (next_id_ < end_id_) {
      const size_t count = std::min<size_t>(size - filled_, end_id_ - next_id_);
      ListRows(part_.tasks[task_], next_id_, row_size_, {&addresses_[filled_], count},
               &sizes_[filled_]);
      next_id_ += count;
      filled_ += count;
    } else if (task_ + 1 < part_.tasks.size()) {
      StartTask(task_ + 1, 0);
    } else {
      // Past the last row, the entries point at memory that is in cache already.
      std::fill_n(&addresses_[filled_], size - filled_, reinterpret_cast<uintptr_t>(this));
      std::fill_n(&sizes_[filled_], size - filled_, 0);
      filled_ = size;
    }
  }
}

}  // namespace sparch::cpu
