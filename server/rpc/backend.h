#pragma once

#include "server/metrics.h"
#include "server/models/registry.h"
#include "server/rpc/send_watchdog.h"
#include "server/scheduler.h"
#include "sparch/memory.h"

namespace sparch::server {

// Holds the parts of the server that the inference services share.
struct Backend {
  Registry& registry;
  Scheduler& scheduler;
  Metrics& metrics;
  OutputAllocator& online_outputs;
  OutputAllocator& batch_outputs;
  SendWatchdog& send_watchdog;
};

}  // namespace sparch::server
