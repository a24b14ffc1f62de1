#pragma once

#include <grpcpp/support/status.h>

#include <string>

#include "absl/status/status.h"

namespace sparch::server {

inline grpc::Status ToGrpc(const absl::Status& status) {
  // Clients drop a whole reply whose trailers pass 8 KiB, and each byte may be sent as three.
  constexpr size_t kMaxMessageBytes = 2000;
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kMaxMessageBytes))};
}

}  // namespace sparch::server
