#pragma once

#include "server/models/registry.h"

namespace sparch::server {

// Admin.Learn, once the caller is allowed. `context` has limits.
absl::Status Learn(const Registry& registry, const v1::LearnRequest& request,
                   const Context& context, v1::LearnResponse& response);

}  // namespace sparch::server
