#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "sparch/options.h"
#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/tables/row_store.h"

namespace sparch {

// Opens the table's store on SSD or in Redis, without a cache. Its buffers are reserved against
// `limit`.
absl::StatusOr<std::shared_ptr<RowStore>> OpenStore(const ModelFolder& folder, size_t table,
                                                    Home::Kind kind,
                                                    std::shared_ptr<MemoryLimit> limit = nullptr);

// Opens the table's file if it has one, and otherwise its store. It is for reading a few rows.
absl::StatusOr<std::shared_ptr<RowStore>> OpenRows(const ModelFolder& folder, size_t table);

// Calls OpenRows for every table, and returns a value for EngineOptions::placements.
absl::StatusOr<std::vector<std::vector<Placement>>> OpenAllRows(const ModelFolder& folder);

}  // namespace sparch
