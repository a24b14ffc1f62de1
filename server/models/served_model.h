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
  size_t own_bytes = 0;  // of host memory, besides its tables: id maps and the head
  std::unique_ptr<ModelMetrics> metrics;
  std::unique_ptr<Engine> engine;
};

// Keeps a version loaded while a request uses it. Dropping the last one frees nothing on that
// thread.
using ModelHandle = std::shared_ptr<const ServedModel>;

}  // namespace sparch::server
