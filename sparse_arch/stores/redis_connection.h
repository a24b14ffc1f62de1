// A non-blocking connection to one Redis node. No other file uses hiredis.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

struct redisContext;  // NOLINT(readability-identifier-naming): hiredis names it

namespace sparch {

struct RedisReply {
  bool is_error = false;
  std::string_view text;  // A string or an error, valid only during the callback.
  int64_t number = 0;
};

// Not thread-safe. After an error it cannot be used again.
class RedisConnection {
 public:
  // Starts to connect to HOST:PORT.
  static absl::StatusOr<RedisConnection> Open(const std::string& address);

  int descriptor() const;
  bool has_output() const { return has_output_; }

  // `command` is in the wire format.
  void Append(std::string_view command);
  // These two do as much as the socket allows without blocking.
  absl::Status Write();
  absl::Status Read(absl::FunctionRef<void(const RedisReply&)> on_reply);

 private:
  absl::Status Failure() const;

  std::shared_ptr<redisContext> context_;
  bool has_output_ = false;
};

}  // namespace sparch
