#pragma once

#include <string>

#include "kernels/pool_task.h"
#include "sparch/memory.h"
#include "sparse_arch/tables/row_store.h"

namespace sparch {

// Rows in memory that a kernel can read. Copies share them, so several models can hold one table.
struct Table {
  TableView view;
  Memory memory;
  size_t bytes = 0;
  std::string checksum;  // Covers the rows as they were stored in their file.
};

// A column shard of a loaded table. Most tables have just one.
struct Shard {
  Columns columns;
  uint32_t executor = 0;  // An index into the model's executors.
  Table resident;         // Holds the rows if `store` is null.
  std::shared_ptr<RowStore> store;
};

}  // namespace sparch
