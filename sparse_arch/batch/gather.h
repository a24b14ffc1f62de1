// Turns a table that lives elsewhere into a scratch table, so that the same kernel can pool it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/pool_task.h"
#include "sparse_arch/memory/arena.h"
#include "sparse_arch/tables/table_info.h"

namespace sparch {

struct Gather {
  std::span<const int64_t> keys;  // the distinct rows needed, ascending
  std::span<std::byte> rows;      // where a RowStore is to put them
};

// Points `tasks`, which all read `table` and have resolved ids, at a scratch table in `arena`.
Gather PrepareGather(const TableInfo& table, std::span<PoolTask* const> tasks, Arena& arena);

}  // namespace sparch
