// Interprets a table's entry in the model config.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "sparch/v1/model_config.pb.h"
#include "sparse_arch/files/safetensors.h"
#include "sparse_arch/tables/table_info.h"

namespace sparch {

inline constexpr uint32_t kStoreFormatVersion = 1;

struct ConfiguredShard {
  Columns columns;
  Home home;
};

// Returns the column shards in order. A table that is not sharded has one.
std::vector<ConfiguredShard> ConfiguredShards(const v1::TableConfig& config, uint32_t dim);

// Returns false if the table was imported and every shard is in a store.
bool HasTensor(const v1::TableConfig& config);

// Validates the entry, and checks that it matches `tensor`, which is null if !HasTensor(config).
absl::StatusOr<TableInfo> DescribeTable(const v1::TableConfig& config, const StoredTensor* tensor);

}  // namespace sparch
