// The work that a load does on every item. No update may be applied meanwhile.
#pragma once

#include "absl/functional/function_ref.h"
#include "sparse_arch/pipeline/pipeline.h"

namespace sparch {

// These two implement Engine::CheckCatalog and Engine::FillItemCache.
absl::Status CheckEveryItem(const Model& model, ObjectPool<Pipeline>& pipelines,
                            absl::FunctionRef<absl::Status()> keep_going);
void ComputeEveryItem(const Model& model, ObjectPool<Pipeline>& pipelines,
                      absl::FunctionRef<absl::Status()> keep_going);

}  // namespace sparch
