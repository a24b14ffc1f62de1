#pragma once

#include "absl/status/status.h"
#include "sparch/options.h"
#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/model/model.h"

namespace sparch {

// Fills `model`, which is new: places the tables, and reads everything that is not left to a store.
absl::Status LoadModel(const ModelFolder& folder, const EngineOptions& options, Model& model);

}  // namespace sparch
