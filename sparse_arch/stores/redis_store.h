// Stores a table in Redis, as one string per row. docs/placement.md describes the keys. Readers and
// writers log in with $SPARCH_REDIS_PASSWORD and $SPARCH_REDIS_USER, if those are set.
#pragma once

#include <memory>

#include "sparch/v1/model_config.pb.h"
#include "sparse_arch/stores/store_writer.h"
#include "sparse_arch/tables/row_store.h"

namespace sparch {

// Fails unless the cluster has the whole table.
absl::StatusOr<std::shared_ptr<RowStore>> OpenRedisStore(const v1::StoreConfig& config);

absl::StatusOr<std::unique_ptr<StoreWriter>> MakeRedisWriter(const v1::StoreConfig& config);

}  // namespace sparch
