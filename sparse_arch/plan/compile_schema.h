#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "sparch/v1/model_config.pb.h"
#include "sparse_arch/plan/schema.h"

namespace sparch {

// `tables` describes config.tables(), in order. If it succeeds, every group and key can be planned.
absl::StatusOr<Schema> CompileSchema(const v1::ModelConfig& config, std::vector<TableInfo> tables);

}  // namespace sparch
