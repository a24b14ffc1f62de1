#pragma once

#include "absl/status/status.h"
#include "sparch/v1/model_config.pb.h"
#include "sparse_arch/plan/schema.h"

namespace sparch {

// Adds the catalog to a schema that has all of its features.
absl::Status CompileCatalog(const v1::CatalogConfig& config, Schema& schema);

}  // namespace sparch
