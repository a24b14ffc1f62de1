#pragma once

#include <atomic>
#include <memory>

#include "sparse_arch/stores/redis_cluster.h"
#include "sparse_arch/stores/redis_slot_map.h"

namespace sparch {

// An event loop with one connection to each node of a cluster. It routes commands, follows
// redirects, and sends a command elsewhere if its node fails. Add and Stop may be called from any
// thread.
class RedisLoop {
 public:
  // The arguments of RedisCluster::Send.
  struct Request {
    RedisCommands commands;
    RedisCluster::ReplyHandler on_reply;
    Done done;
    Context::Clock::time_point deadline;
    const std::atomic<bool>* cancelled = nullptr;
  };

  static absl::StatusOr<std::shared_ptr<RedisLoop>> Create(const RedisCluster::Options& options,
                                                           const Resolver& resolve,
                                                           std::shared_ptr<RedisSlotMap> slots);

  virtual ~RedisLoop() = default;

  // Returns after Stop.
  virtual void Run() = 0;
  virtual void Add(Request request) = 0;
  virtual void Stop() = 0;
};

}  // namespace sparch
