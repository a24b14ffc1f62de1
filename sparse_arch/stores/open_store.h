#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "sparch/options.h"
#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/tables/row_store.h"

namespace sparch {

// The table on SSD or in Redis, without a cache.
absl::StatusOr<std::shared_ptr<RowStore>> OpenStore(const ModelFolder& folder, size_t table,
                                                    Home::Kind kind);

// For a tool that needs a few rows: from its file if it has one, else from its store.
absl::StatusOr<std::shared_ptr<RowStore>> OpenRows(const ModelFolder& folder, size_t table);

// Every table so.
absl::StatusOr<std::vector<std::vector<Placement>>> PlaceInFiles(const ModelFolder& folder);

}  // namespace sparch
