// Lines tasks up so that prefetching carries on from one into the next.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/share.h"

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
  // Ids from here on ask for nothing: those after the run, or all if its rows stay in cache.
  uint32_t quiet;
  const Extent* beyond;
};

// The bags of the part's task `index`.
inline Run RunOf(const Part& part, size_t index) {
  const PoolTask& task = part.tasks[index];
  Run run{&task, index == 0 ? part.begin_bag : 0,
          index + 1 == part.tasks.size() ? part.end_bag : task.bags.num_bags,
          PrefetchDepth(task.table)};
  const uint32_t begin = BagStart(task.bags, run.begin_bag);
  const uint32_t end = BagStart(task.bags, run.end_bag);
  if (!StaysInCache(task.table, end - begin)) {
    run.tail = end - std::min(run.depth, end - begin);
    run.quiet = end;
  }
  return run;
}

// A run's head is its first rows, which it starts too late to ask for itself.
inline uint32_t HeadSize(const Run& run) { return run.quiet - run.tail; }

// Walks the rows of the heads of all runs, in order.
class Heads {
 public:
  explicit Heads(const Part& part) : part_(part) {}

  // Past the last row, it gives a harmless address.
  void Take(std::span<Extent> rows) {
    while (!rows.empty()) {
      if (next_id_ == end_id_ && !Advance()) {
        std::ranges::fill(rows, Extent{reinterpret_cast<uintptr_t>(this), 1});
        return;
      }
      const PoolTask& task = part_.tasks[next_task_ - 1];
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
    if (next_task_ == part_.tasks.size()) return false;
    const Run run = RunOf(part_, next_task_++);
    next_id_ = BagStart(run.task->bags, run.begin_bag);
    end_id_ = next_id_ + HeadSize(run);
    return true;
  }

  Part part_;
  size_t next_task_ = 0;
  size_t next_id_ = 0;
  size_t end_id_ = 0;
};

}  // namespace sparch::cpu
