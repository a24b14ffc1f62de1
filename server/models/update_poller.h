#pragma once

#include <set>
#include <thread>

#include "server/models/registry.h"
#include "server/models/work_queue.h"

namespace sparch::server {

// Polls the follower of every loaded version on a few threads, so that an update which is slow, or
// waits for requests, holds up no other version's. The threads keep the normal priority, because
// requests wait while an update is applied.
class UpdatePoller {
 public:
  explicit UpdatePoller(const Registry& registry) : registry_(registry) {}

 private:
  void Run(const std::stop_token& stop);
  void Enqueue(WorkQueue& workers, const ModelHandle& model, const std::stop_token& stop);

  const Registry& registry_;
  Mutex mutex_;
  // The followers that are queued or being polled.
  std::set<const Follower*> busy_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_{[this](const std::stop_token& stop) { Run(stop); }};
};

}  // namespace sparch::server
