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

struct RedisAddress {
  // Parses HOST:PORT.
  static absl::StatusOr<RedisAddress> Parse(const std::string& text);

  std::string host;
  int port = 0;
};

struct RedisReply {
  bool is_error = false;
  std::string_view text;  // A string or an error, valid only during the callback.
  int64_t number = 0;
};

// Not thread-safe. After an error it cannot be used again.
class RedisConnection {
 public:
  // Starts to connect. The host must be numeric.
  absl::Status Open(const RedisAddress& address);

  // Returns -1 until the connection is opened.
  int descriptor() const;
  bool has_output() const { return written_ < output_.size(); }

  // `command` is in the wire format. It may be appended before the connection is opened.
  void Append(std::string_view command) { output_ += command; }
  // These two do as much as the socket allows without blocking.
  absl::Status Write();
  absl::Status Read(absl::FunctionRef<void(const RedisReply&)> on_reply);

 private:
  absl::Status Failure() const;

  std::shared_ptr<redisContext> context_;
  std::string output_;
  size_t written_ = 0;
};

}  // namespace sparch
