#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/status.h"

namespace sparch::tools {

// Calls `write` to fill a staging folder with about `bytes`, and then moves it to `path`, so that
// the model appears whole or not at all. `path` may be an empty folder. The next attempt removes
// what a killed one left. If `resumable`, it starts from that instead, and also from what a failure
// left.
absl::Status PublishFolder(const std::string& path, uint64_t bytes,
                           const std::function<absl::Status(const std::string& folder)>& write,
                           bool resumable = false);

}  // namespace sparch::tools
