// The resolve stage: from a feature's ids to row numbers that a kernel may trust.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/pool_task.h"
#include "sparse_arch/memory/arena.h"
#include "sparse_arch/plan/schema.h"

namespace sparch {

// Applies the lookup's padding and default ids and its table's out-of-range rule. Where they
// change nothing, `bags` keeps pointing at the request's own ids; otherwise at a copy in `arena`.
// `out_of_range` is set even if the rule rejects the request.
absl::Status Resolve(const Schema& schema, const Lookup& lookup, Arena& arena, Bags& bags,
                     uint64_t& out_of_range);

}  // namespace sparch
