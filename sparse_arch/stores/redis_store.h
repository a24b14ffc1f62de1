// A table in Redis: a string for each row. docs/placement.md has the keys.
#pragma once

#include <memory>

#include "sparch/v1/model_config.pb.h"
#include "sparse_arch/stores/store_writer.h"
#include "sparse_arch/tables/row_store.h"

namespace sparch {

// Both log in with $SPARCH_REDIS_PASSWORD and $SPARCH_REDIS_USER, if they are set.

// Fails unless the cluster has the whole table.
absl::StatusOr<std::shared_ptr<RowStore>> OpenRedisStore(const v1::StoreConfig& config);

absl::StatusOr<std::unique_ptr<StoreWriter>> MakeRedisWriter(const v1::StoreConfig& config);

}  // namespace sparch
