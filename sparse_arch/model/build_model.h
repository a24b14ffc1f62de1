#pragma once

#include "absl/status/status.h"
#include "sparch/options.h"
#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/model/model.h"

namespace sparch {

// Fills a new `model`: it places the tables, and reads all rows that are not in a store. If the
// folder has a head, LoadHead must have been called.
absl::Status BuildModel(const ModelFolder& folder, const EngineOptions& options, Model& model);

}  // namespace sparch
