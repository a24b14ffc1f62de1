// What a table's entry in the config means.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "sparch/v1/model_config.pb.h"
#include "sparse_arch/files/safetensors.h"
#include "sparse_arch/tables/info.h"

namespace sparch {

inline constexpr uint32_t kStoreFormatVersion = 1;

// A column shard as the config asks for it.
struct WantedShard {
  Columns columns;
  Home home;
};

// At least one, in column order.
std::vector<WantedShard> WantedShards(const v1::TableConfig& config, uint32_t dim);

// False if all of its rows have been imported into stores.
bool HasTensor(const v1::TableConfig& config);

// Checks the entry against itself, and against its tensor, which is null if it has none.
absl::StatusOr<TableInfo> DescribeTable(const v1::TableConfig& config, const StoredTensor* tensor);

}  // namespace sparch
