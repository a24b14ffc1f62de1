#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <thread>

#include "base/mutex.h"

namespace grpc {
class ServerContext;
}

namespace sparch::server {

// Cancels calls whose clients do not take their replies, which frees the replies' memory.
// Thread-safe.
class SendWatchdog {
 public:
  using Clock = std::chrono::steady_clock;

  // `timeout` returns how long sending a reply may currently take. `on_cancel` is called for each
  // call that is cancelled.
  SendWatchdog(std::function<Clock::duration()> timeout, std::function<void()> on_cancel);
  ~SendWatchdog();

  void Add(grpc::ServerContext& context);
  // Call this before the context is destroyed.
  void Remove(grpc::ServerContext& context);

 private:
  void Watch();

  const std::function<Clock::duration()> timeout_;
  const std::function<void()> on_cancel_;
  Mutex mutex_;
  std::condition_variable stop_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<grpc::ServerContext*, Clock::time_point> sending_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace sparch::server
