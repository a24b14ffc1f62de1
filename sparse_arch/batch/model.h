#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "sparse_arch/executors/executor.h"
#include "sparse_arch/limits.h"
#include "sparse_arch/plan/plan.h"
#include "sparse_arch/tables/row_store.h"

namespace sparch {

// A loaded model, as batches see it. It does not change while they run.
struct Model {
  struct PlacedTable {
    uint32_t executor = 0;
    Table resident;                   // if there is no store
    std::shared_ptr<RowStore> store;  // or null
  };

  Schema schema;
  Plan default_plan;
  Limits limits;
  std::vector<std::shared_ptr<Executor>> executors;
  std::vector<PlacedTable> tables;  // in the order of schema.tables
};

}  // namespace sparch
