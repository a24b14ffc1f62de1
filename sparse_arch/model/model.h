#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "sparch/limits.h"
#include "sparch/memory.h"
#include "sparse_arch/executors/executor.h"
#include "sparse_arch/plan/plan.h"
#include "sparse_arch/tables/id_map.h"

namespace sparch {

struct Head;

// A loaded model, as batches see it. It does not change while they run.
struct Model {
  struct PlacedTable {
    std::vector<Shard> shards;
    bool has_store = false;
    std::unique_ptr<IdMap> id_map;  // or null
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
  std::shared_ptr<OutputAllocator> gather_memory;    // likewise
  bool has_stores = false;
  std::vector<std::shared_ptr<Executor>> executors;  // those that work apart come first
  std::vector<PlacedTable> tables;                   // in the order of schema.tables
  std::vector<LookupData> lookups;                   // in the order of schema.lookups
};

}  // namespace sparch
