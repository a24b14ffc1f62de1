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
  // The second word must be the key.
  void Add(std::initializer_list<std::string_view> words);

  size_t size() const { return slots_.size(); }
  uint16_t slot(size_t index) const { return slots_[index]; }
  // Returns a command in the wire format.
  std::string_view text(size_t index) const {
    return std::string_view(text_).substr(starts_[index], starts_[index + 1] - starts_[index]);
  }

 private:
  std::string text_;
  std::vector<size_t> starts_ = {0};
  std::vector<uint16_t> slots_;
};

// A client of Redis Cluster, Valkey or a single server. It has one thread, and one connection per
// node, and learns from redirects which node has which keys. Thread-safe.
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

  // Receives the index of a command and its successful reply. Replies come in any order.
  using ReplyHandler = std::function<void(size_t, const RedisReply&)>;

  // Callers with the same options share one client, which connects on first use.
  static absl::StatusOr<std::shared_ptr<RedisCluster>> Get(const Options& options);

  virtual ~RedisCluster() = default;

  // Calls `on_reply` for each command and then `done`, on the client's thread. If a node is down or
  // silent, `done` gets UNAVAILABLE, at the latest shortly before the deadline.
  virtual void Send(RedisCommands commands, const Context& context, ReplyHandler on_reply,
                    Done done) = 0;
};

}  // namespace sparch
