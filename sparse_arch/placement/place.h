// Turns the planner's choices into the executors and open stores that an engine is loaded with.
#pragma once

#include <vector>

#include "sparch/options.h"
#include "sparse_arch/placement/planner.h"

namespace sparch {

// Returns a value for EngineOptions::placements. It opens the stores and allocates their caches.
absl::StatusOr<std::vector<std::vector<Placement>>> OpenPlacement(const ModelFolder& folder,
                                                                  const ModelPlacement& chosen,
                                                                  const EngineOptions& options);

// Chooses a placement, assuming that the model may use all of the GPUs and of the RAM, and opens
// it. It sets the `placements` of `options`, and `item_cache_bytes` if that is not set.
absl::Status PlaceModel(const ModelFolder& folder, EngineOptions& options);

}  // namespace sparch
