#pragma once

#include "sparch/v1/model_metadata.pb.h"
#include "sparse_arch/plan/schema.h"

namespace sparch {

// Lists the model's tables, features and outputs. The caller adds its name and version.
v1::ModelMetadata Describe(const Schema& schema);

}  // namespace sparch
