#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "server/metrics.h"
#include "sparch/engine.h"
#include "sparse_arch/placement/planner.h"

namespace sparch::server {

class Follower;

// One loaded version of a model.
struct ServedModel {
  std::string name;
  int64_t version = 0;
  size_t own_bytes =
      0;  // of host memory, besides its tables: id maps, caches, indexes and the head
  std::unique_ptr<ModelMetrics> metrics;
  std::unique_ptr<Engine> engine;
  std::vector<TablePlan> tables;       // with a shard for each of the engine's
  std::shared_ptr<Follower> follower;  // if it has a mutable table
};

// Keeps a version loaded while a request uses it. Dropping the last one frees nothing on that
// thread.
using ModelHandle = std::shared_ptr<const ServedModel>;

}  // namespace sparch::server
