#pragma once

#include "server/metrics.h"
#include "server/models/registry.h"
#include "server/rpc/send_watch.h"
#include "server/scheduler.h"
#include "sparch/memory.h"

namespace sparch::server {

// What the services serve from.
struct Backend {
  Registry& registry;
  Scheduler& scheduler;
  Metrics& metrics;
  OutputAllocator& online_outputs;
  OutputAllocator& batch_outputs;
  SendWatch& send_watch;
};

}  // namespace sparch::server
