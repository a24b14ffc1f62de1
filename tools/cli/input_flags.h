#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "tools/score/options.h"

namespace sparch::tools {

// The flags that say how to read rows from files.
struct InputFlags {
  absl::StatusOr<score::InputOptions> Parse() const;

  score::InputOptions plain;  // The flags below are parsed into a copy of this.
  std::string delimiter;
  std::string ids = "decimal";
};

}  // namespace sparch::tools
