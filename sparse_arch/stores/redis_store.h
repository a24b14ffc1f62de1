// Stores a table in Redis, as one string per row. docs/placement.md describes the keys. Readers and
// writers log in with $SPARCH_REDIS_PASSWORD and $SPARCH_REDIS_USER, if those are set. Both refuse
// a table that is keyed by id if a node may evict its keys, and warn if a node does not say.
#pragma once

#include <memory>

#include "sparch/v1/model_config.pb.h"
#include "sparse_arch/memory/memory_limit.h"
#include "sparse_arch/stores/store_writer.h"
#include "sparse_arch/tables/row_store.h"

namespace sparch {

// Fails unless the cluster has the whole table. Fetches reserve their buffers against `limit`.
absl::StatusOr<std::shared_ptr<RowStore>> OpenRedisStore(const v1::StoreConfig& config,
                                                         std::shared_ptr<MemoryLimit> limit);

absl::StatusOr<std::unique_ptr<StoreWriter>> MakeRedisWriter(const v1::StoreConfig& config);

}  // namespace sparch
