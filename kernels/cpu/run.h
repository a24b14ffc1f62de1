// Lines tasks up so that prefetching carries on from one into the next.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "kernels/cpu/pool.h"
#include "kernels/cpu/prefetch.h"

namespace sparch::cpu {

// Some consecutive bags of a task, and what to ask for while pooling them.
struct Run {
  const PoolTask* task;
  uint32_t begin_bag;
  uint32_t end_bag;
  // Pooling id i asks for the row of id i + depth. From id `tail` on, that would be past the end
  // of the run, so it asks for beyond[i - tail], a row of a later run.
  uint32_t depth;
  uint32_t tail;
  const Extent* beyond;
};

// The bags of task `index` that fall to `share`.
inline Run RunOf(std::span<const PoolTask> tasks, size_t index, Share share) {
  const PoolTask& task = tasks[index];
  Run run{&task, 0, task.bags.num_bags, PrefetchDepth(task.table)};
  if (share.count > 1) {
    // Tasks with fewer bags than shares, as request-only ones are, would all fall to the same one.
    const uint64_t bags = task.bags.num_bags;
    const uint64_t part = bags < share.count ? (share.index + index) % share.count : share.index;
    run.begin_bag = static_cast<uint32_t>(bags * part / share.count);
    run.end_bag = static_cast<uint32_t>(bags * (part + 1) / share.count);
  }
  const uint32_t end = BagStart(task.bags, run.end_bag);
  run.tail = end - std::min(run.depth, end - BagStart(task.bags, run.begin_bag));
  return run;
}

// A run's head is its first rows, which it starts too late to ask for itself.
inline uint32_t HeadSize(const Run& run) {
  return BagStart(run.task->bags, run.end_bag) - run.tail;
}

// Walks the rows of the heads of all runs, in order.
class Heads {
 public:
  Heads(std::span<const PoolTask> tasks, Share share) : tasks_(tasks), share_(share) {}

  // Past the last row, it gives a harmless address.
  void Take(std::span<Extent> rows) {
    while (!rows.empty()) {
      if (next_id_ == end_id_ && !Advance()) {
        std::ranges::fill(rows, Extent{reinterpret_cast<uintptr_t>(this), 1});
        return;
      }
      const PoolTask& task = tasks_[next_task_ - 1];
      const size_t size = RowBytes(task.table.format, task.table.dim);
      const size_t count = std::min<size_t>(rows.size(), end_id_ - next_id_);
      for (size_t i = 0; i < count; ++i) {
        rows[i] = {RowAddress(task.table, IdAt(task.bags, next_id_ + i)), size};
      }
      next_id_ += count;
      rows = rows.subspan(count);
    }
  }

 private:
  bool Advance() {
    if (next_task_ == tasks_.size()) return false;
    const Run run = RunOf(tasks_, next_task_++, share_);
    next_id_ = BagStart(run.task->bags, run.begin_bag);
    end_id_ = next_id_ + HeadSize(run);
    return true;
  }

  std::span<const PoolTask> tasks_;
  Share share_;
  size_t next_task_ = 0;
  size_t next_id_ = 0;
  size_t end_id_ = 0;
};

}  // namespace sparch::cpu
