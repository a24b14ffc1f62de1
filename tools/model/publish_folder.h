#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/status.h"

namespace sparch::tools {

// Calls `write` to fill a staging folder with about `bytes`, and then moves it to `path`, so that
// the model appears whole or not at all. `path` may be an empty folder. If `resumable`, the staging
// folder survives a failure or a kill, and the next attempt starts from it.
absl::Status PublishFolder(const std::string& path, uint64_t bytes,
                           const std::function<absl::Status(const std::string& folder)>& write,
                           bool resumable = false);

}  // namespace sparch::tools
