#pragma once

#include <grpcpp/server_context.h>

#include "sparch/context.h"

namespace sparch::server {

inline Context::Clock::time_point DeadlineOf(const grpc::ServerContext& context) {
  using Clock = Context::Clock;
  const auto left = context.deadline() - std::chrono::system_clock::now();
  return left > std::chrono::hours(24) ? Clock::time_point::max() : Clock::now() + left;
}

}  // namespace sparch::server
