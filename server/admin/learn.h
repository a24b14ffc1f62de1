#pragma once

#include "server/models/registry.h"

namespace sparch::server {

// Implements Admin.Learn for a caller whose access has been checked. `context.limits` must be set.
absl::Status Learn(const Registry& registry, const v1::LearnRequest& request,
                   const Context& context, v1::LearnResponse& response);

}  // namespace sparch::server
