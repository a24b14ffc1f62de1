#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "sparch/context.h"
#include "sparse_arch/stores/name_lookup.h"
#include "sparse_arch/stores/redis_commands.h"
#include "sparse_arch/stores/redis_connection.h"

namespace sparch {

// A client of Redis Cluster, Valkey or a single server. It learns from redirects which node has
// which keys. Online and batch requests each have a thread, and a connection to each node, so no
// online command waits behind a batch one. Thread-safe.
class RedisCluster {
 public:
  struct Options {
    auto operator<=>(const Options&) const = default;

    std::vector<std::string> nodes;  // At least one HOST:PORT.
    std::string user;
    std::string password;
    // The time within which a node that has pending commands must send its next reply.
    std::chrono::milliseconds timeout{1000};
  };

  // Receives the index of a command, its reply, and the node's address. Replies come in any order.
  using ReplyHandler = std::function<void(size_t, const RedisReply&, const std::string&)>;

  // Callers with the same options share one client, which connects on first use.
  static std::shared_ptr<RedisCluster> Get(const Options& options);
  static std::shared_ptr<RedisCluster> Create(const Options& options, const Resolver& resolve);

  virtual ~RedisCluster() = default;

  // Calls `on_reply` for each command and then `done`, on a thread of the client. If a node is down
  // or silent, `done` gets UNAVAILABLE, at the latest shortly before the deadline. If this fails or
  // throws std::bad_alloc, it calls neither.
  virtual absl::Status Send(RedisCommands commands, const Context& context, ReplyHandler on_reply,
                            Done done) = 0;

  // Returns one of `slots` for each node that is known to have any of them.
  virtual std::vector<uint16_t> OneSlotPerNode(std::vector<uint16_t> slots) const = 0;
};

}  // namespace sparch
