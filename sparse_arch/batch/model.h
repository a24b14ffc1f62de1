#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "sparse_arch/executors/executor.h"
#include "sparse_arch/limits.h"
#include "sparse_arch/plan/plan.h"
#include "sparse_arch/tables/id_map.h"
#include "sparse_arch/tables/row_store.h"

namespace sparch {

struct Head;

// A loaded model, as batches see it. It does not change while they run.
struct Model {
  struct PlacedTable {
    uint32_t executor = 0;
    Table resident;                       // if there is no store
    std::shared_ptr<RowStore> store;      // or null
    std::shared_ptr<const IdMap> id_map;  // or null
  };

  // What a lookup needs from the files.
  struct LookupData {
    std::vector<float> position_weights;
    int64_t default_row = 0;
  };

  Schema schema;
  Plan default_plan;
  Limits limits;
  std::shared_ptr<const Head> head;                  // or null
  std::function<void(std::function<void()>)> defer;  // as in EngineOptions
  std::vector<std::shared_ptr<Executor>> executors;
  std::vector<PlacedTable> tables;  // in the order of schema.tables
  std::vector<LookupData> lookups;  // in the order of schema.lookups
};

}  // namespace sparch
