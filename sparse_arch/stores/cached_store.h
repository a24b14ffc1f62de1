#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "sparse_arch/memory/memory_limit.h"
#include "sparse_arch/tables/row_store.h"

namespace sparch {

// Puts a RowCache of at most `bytes` in front of `store`. It caches `part` of each row. A fetch
// without misses completes at once, on the calling thread. Lists of misses are reserved against
// `limit`.
absl::StatusOr<std::shared_ptr<RowStore>> WithCache(std::shared_ptr<RowStore> store, RowPart part,
                                                    size_t bytes,
                                                    std::shared_ptr<MemoryLimit> limit = nullptr);

}  // namespace sparch
