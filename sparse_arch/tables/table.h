#pragma once

#include <string>

#include "kernels/pool_task.h"
#include "sparch/memory.h"
#include "sparse_arch/tables/row_store.h"

namespace sparch {

// Rows in memory that an executor's kernel can read. Copies share the rows, which are apart from
// any plan so that several models can hold them.
struct Table {
  TableView view;
  Memory memory;
  size_t bytes = 0;
  std::string checksum;  // of the rows as their file had them
};

// Some columns of a loaded model's table; usually all.
struct Shard {
  Columns columns;
  uint32_t executor = 0;            // among the model's
  Table resident;                   // if there is no store
  std::shared_ptr<RowStore> store;  // or null
};

}  // namespace sparch
