#pragma once

#include "absl/status/status.h"
#include "sparse_arch/batch/model.h"
#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/options.h"

namespace sparch {

// Fills `model`, which is new: places the tables, and reads everything that is not left to a store.
absl::Status LoadModel(const ModelFolder& folder, const EngineOptions& options, Model& model);

}  // namespace sparch
