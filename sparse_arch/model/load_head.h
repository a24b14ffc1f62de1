#pragma once

#include "absl/status/status.h"
#include "sparse_arch/files/model_folder.h"

namespace sparch {

// Starts the folder's head in ONNX Runtime, matches it to the model, and adds its outputs to the
// folder's schema. It does nothing if the model has no head, or if the head is already loaded.
absl::Status LoadHead(ModelFolder& folder, ModelFolder::Use use = ModelFolder::kServing);

}  // namespace sparch
