#pragma once

#include <chrono>

#include "client/cli/commands.h"
#include "client/client.h"

namespace sparch::cli {

inline client::Client Connect(const Remote& remote, int retries = client::ClientOptions().retries) {
  const std::chrono::duration<double> timeout(remote.timeout_seconds);
  return client::Client(remote.target,
                        {std::chrono::ceil<std::chrono::milliseconds>(timeout), retries});
}

}  // namespace sparch::cli
