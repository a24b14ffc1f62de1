#pragma once

#include "server/metrics.h"
#include "server/registry.h"
#include "server/scheduler.h"
#include "sparse_arch/limits.h"
#include "sparse_arch/memory/lease.h"

namespace sparch::server {

// What protocol adapters serve from.
struct Backend {
  Registry& registry;
  Scheduler& scheduler;
  Metrics& metrics;
  OutputAllocator& outputs;
  Limits limits;
};

}  // namespace sparch::server
