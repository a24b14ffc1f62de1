#pragma once

#include "absl/status/status.h"
#include "sparch/v1/model_config.pb.h"
#include "sparse_arch/plan/schema.h"

namespace sparch {

// Applies the config's `features` to a schema that has its lookups and dense features.
absl::Status CompileFeatures(const v1::ModelConfig& config, Schema& schema);

}  // namespace sparch
