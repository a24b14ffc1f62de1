// One connection to a Redis node, which never blocks. This is all that sparch knows of hiredis.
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
  std::string_view text;  // of a string or an error; it lasts for the call that is given it
  int64_t number = 0;
};

// Not thread-safe. After an error it is of no more use.
class RedisConnection {
 public:
  // Starts to connect to HOST:PORT.
  static absl::StatusOr<RedisConnection> Open(const std::string& address);

  int descriptor() const;
  bool has_output() const { return has_output_; }

  // `command` is in the wire format.
  void Append(std::string_view command);
  // Each does what the socket allows now.
  absl::Status Write();
  absl::Status Read(absl::FunctionRef<void(const RedisReply&)> take);

 private:
  absl::Status Failure() const;

  std::shared_ptr<redisContext> context_;
  bool has_output_ = false;
};

}  // namespace sparch
