#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/status.h"

namespace sparch::cli {

// Has `write` fill a model folder of about `bytes`, which then appears at `path` whole, or not at
// all. `path` may be an empty folder. If `resumable`, what `write` leaves when it fails or is
// killed is there for it on the next try.
absl::Status PublishFolder(const std::string& path, uint64_t bytes,
                           const std::function<absl::Status(const std::string& folder)>& write,
                           bool resumable = false);

}  // namespace sparch::cli
