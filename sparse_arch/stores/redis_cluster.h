#pragma once

#include <chrono>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "sparch/context.h"
#include "sparse_arch/stores/redis_connection.h"

namespace sparch {

// Commands that are sent together, each to the node that has its key.
class RedisCommands {
 public:
  // The second word is the key.
  void Add(std::initializer_list<std::string_view> words);

  size_t size() const { return slots_.size(); }
  uint16_t slot(size_t index) const { return slots_[index]; }
  // In the wire format.
  std::string_view text(size_t index) const {
    return std::string_view(text_).substr(starts_[index], starts_[index + 1] - starts_[index]);
  }

 private:
  std::string text_;
  std::vector<size_t> starts_ = {0};
  std::vector<uint16_t> slots_;
};

// A client of Redis Cluster, Valkey or a single server, with one thread and one connection for each
// node. It learns which node has which keys from their redirects. Thread-safe.
class RedisCluster {
 public:
  struct Options {
    auto operator<=>(const Options&) const = default;

    std::vector<std::string> nodes;  // HOST:PORT; at least one
    std::string user;
    std::string password;
    // For a node that has commands to give its next reply.
    std::chrono::milliseconds timeout{1000};
  };

  // Gets the position of a command, and its reply, which is no error. Replies come in any order.
  using Taker = std::function<void(size_t, const RedisReply&)>;

  // Those with the same options share one client. It connects on first use.
  static absl::StatusOr<std::shared_ptr<RedisCluster>> Get(const Options& options);

  virtual ~RedisCluster() = default;

  // `take` and then `done` are called on the client's thread. If a node that is needed is down or
  // silent, `done` gets UNAVAILABLE, a little before the deadline at the latest.
  virtual void Send(RedisCommands commands, const Context& context, Taker take, Done done) = 0;
};

}  // namespace sparch
