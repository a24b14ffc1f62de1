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
class SendWatch {
 public:
  using Clock = std::chrono::steady_clock;

  // `patience` says how long a reply may take as things now stand. `on_cancel` follows each call.
  SendWatch(std::function<Clock::duration()> patience, std::function<void()> on_cancel);
  ~SendWatch();

  void Add(grpc::ServerContext& context);
  // Before the context goes.
  void Remove(grpc::ServerContext& context);

 private:
  void Watch();

  const std::function<Clock::duration()> patience_;
  const std::function<void()> on_cancel_;
  Mutex mutex_;
  std::condition_variable stop_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<grpc::ServerContext*, Clock::time_point> sending_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace sparch::server
