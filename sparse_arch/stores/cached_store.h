#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "sparse_arch/tables/row_store.h"

namespace sparch {

// `store` behind a RowCache of at most `bytes`, which holds one part of each row. A fetch that the
// cache can answer whole completes at once, on the calling thread.
absl::StatusOr<std::shared_ptr<RowStore>> WithCache(std::shared_ptr<RowStore> store, RowPart part,
                                                    size_t bytes);

}  // namespace sparch
