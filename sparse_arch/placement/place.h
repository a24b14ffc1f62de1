// From a plan to the executors and open stores that an engine is loaded with.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "sparch/options.h"
#include "sparse_arch/placement/planner.h"

namespace sparch {

// One placement for each shard of `plan`. It opens the stores, and takes their caches' memory.
absl::StatusOr<std::vector<std::vector<Placement>>> Place(
    const ModelFolder& folder, const MemoryPlan& plan,
    std::span<const std::shared_ptr<Executor>> gpus);

// For a process that has `gpus` and the machine's memory to itself.
absl::StatusOr<std::vector<std::vector<Placement>>> PlanAndPlace(
    const ModelFolder& folder, std::span<const std::shared_ptr<Executor>> gpus);

}  // namespace sparch
