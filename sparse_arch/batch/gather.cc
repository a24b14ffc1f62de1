#include "sparse_arch/batch/gather.h"

#include <algorithm>

namespace sparch {

Gather PrepareGather(const TableInfo& table, std::span<PoolTask* const> tasks, Arena& arena) {
  size_t total = 0;
  for (const PoolTask* task : tasks) total += task->bags.num_ids;
  std::span<int64_t> keys = arena.Allocate<int64_t>(total);
  size_t count = 0;
  for (const PoolTask* task : tasks) {
    for (uint32_t i = 0; i < task->bags.num_ids; ++i) {
      const int64_t id = IdAt(task->bags, i);
      if (id != kSkippedId) keys[count++] = id;
    }
  }
  keys = keys.first(count);
  std::ranges::sort(keys);
  keys = keys.first(count - std::ranges::unique(keys).size());

  const size_t row_bytes = RowBytes(table.format, table.dim);
  const std::span<std::byte> scratch =
      arena.Allocate<std::byte>(keys.size() * row_bytes + kTableSlack);
  std::ranges::fill(scratch.last(kTableSlack), std::byte{0});
  for (PoolTask* task : tasks) {
    const std::span<int64_t> positions = arena.Allocate<int64_t>(task->bags.num_ids);
    for (uint32_t i = 0; i < task->bags.num_ids; ++i) {
      const int64_t id = IdAt(task->bags, i);
      positions[i] = id == kSkippedId ? id : std::ranges::lower_bound(keys, id) - keys.begin();
    }
    task->bags.ids = positions.data();
    task->bags.id_type = DataType::kInt64;
    task->table = {scratch.data(), row_bytes, table.dim, table.format, !keys.empty(), keys.size()};
  }
  return {keys, scratch.first(keys.size() * row_bytes)};
}

}  // namespace sparch
