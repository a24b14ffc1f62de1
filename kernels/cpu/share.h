// Cuts a list of tasks into consecutive parts of like cost. A part keeps to few tables, so rows
// that a request reads again are still in its core's cache.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "kernels/pool_task.h"

namespace sparch::cpu {

// One of `count` disjoint parts.
struct Share {
  uint32_t index = 0;
  uint32_t count = 1;
};

// About the bytes that a task reads and writes for its bags from `begin` to `end`; never 0.
inline uint64_t Cost(const PoolTask& task, uint32_t begin, uint32_t end) {
  const uint64_t row = std::max<uint64_t>(RowBytes(task.table.format, task.table.dim), 64);
  uint64_t rows_out = uint64_t{end - begin} * (task.num_destinations - task.num_repeated);
  if (task.num_repeated > 0)
    rows_out += uint64_t{task.repeats[end] - task.repeats[begin]} * task.num_repeated;
  const uint32_t ids = end - begin == task.bags.num_bags
                           ? task.bags.num_ids
                           : BagStart(task.bags, end) - BagStart(task.bags, begin);
  return 1 + ids * row + rows_out * task.table.dim * SizeOf(task.output_type);
}

inline uint64_t Cost(const PoolTask& task) { return Cost(task, 0, task.bags.num_bags); }

// All bags of `tasks`, but the first task's from `begin_bag` and the last one's up to `end_bag`.
struct Part {
  uint32_t BeginBag(size_t index) const { return index == 0 ? begin_bag : 0; }
  uint32_t EndBag(size_t index) const {
    return index + 1 == tasks.size() ? end_bag : tasks[index].bags.num_bags;
  }

  std::span<const PoolTask> tasks;
  uint32_t begin_bag = 0;
  uint32_t end_bag = 0;
};

// `tasks` is not empty.
inline Part PartOf(std::span<const PoolTask> tasks, Share share) {
  if (share.count == 1) return {tasks, 0, tasks.back().bags.num_bags};
  uint64_t total = 0;
  for (const PoolTask& task : tasks) total += Cost(task);
  // The task and the bag at which share `index` starts.
  const auto cut = [&](uint32_t index) {
    uint64_t left = total / share.count * index;
    for (size_t t = 0; t < tasks.size() && index < share.count; left -= Cost(tasks[t++])) {
      if (left >= Cost(tasks[t])) continue;
      const double fraction = static_cast<double>(left) / static_cast<double>(Cost(tasks[t]));
      return std::pair(t, static_cast<uint32_t>(fraction * tasks[t].bags.num_bags));
    }
    return std::pair(tasks.size() - 1, tasks.back().bags.num_bags);
  };
  const auto [first, begin_bag] = cut(share.index);
  const auto [last, end_bag] = cut(share.index + 1);
  return {tasks.subspan(first, last + 1 - first), begin_bag, end_bag};
}

}  // namespace sparch::cpu
