#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "server/metrics.h"
#include "sparse_arch/engine.h"

namespace sparch::server {

// One loaded version of a model.
struct ServedModel {
  std::string name;
  int64_t version = 0;
  size_t id_map_bytes = 0;
  std::unique_ptr<ModelMetrics> metrics;
  std::unique_ptr<Engine> engine;
};

// Keeps a version loaded while a request uses it. Dropping the last one frees nothing on that
// thread.
using ModelHandle = std::shared_ptr<const ServedModel>;

}  // namespace sparch::server
