// The resolve stage: from a feature's ids to row numbers that a kernel may trust.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/pool_task.h"
#include "sparse_arch/batch/model.h"
#include "sparse_arch/memory/arena.h"

namespace sparch {

// Applies, in this order: the lookup's padding id and max_length, the table's id map and
// out-of-range rule, and the lookup's default id and position weights. Where they change no id,
// `bags` keeps pointing at the request's own; otherwise at a copy in `arena`. `out_of_range` is set
// even if the rule rejects the request.
absl::Status Resolve(const Model& model, uint32_t lookup, Arena& arena, Bags& bags,
                     uint64_t& out_of_range);

// To a kernel, a sequence is a bag per id. With `padded_length`, skipped ids fill each bag up to
// it.
Bags SequenceAsBags(const Bags& sequence, uint32_t padded_length, Arena& arena);

}  // namespace sparch
