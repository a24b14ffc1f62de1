// The resolve stage: from a feature's ids to row numbers that a kernel may trust.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/pool_task.h"
#include "sparse_arch/memory/arena.h"
#include "sparse_arch/model/model.h"

namespace sparch {

struct ResolveCounts {
  uint64_t out_of_range = 0;
  uint64_t defaults = 0;  // ids put into empty bags
};

// Applies, in this order: the lookup's padding id and max_length, the table's id map and
// out-of-range rule, and the lookup's default id and position weights. Where they change no id,
// `bags` keeps pointing at the request's own; otherwise at a copy in `arena`. `counts` is set even
// if the rule rejects the request. If the table's store is keyed by id, the ids stay raw, and the
// rule is left to Gather.
absl::Status Resolve(const Model& model, uint32_t lookup, Arena& arena, Bags& bags,
                     ResolveCounts& counts);

// OK unless the table's rule refuses an id that it lacks.
absl::Status CheckStray(const Schema& schema, const Lookup& lookup, int64_t id, uint32_t bag);

// To a kernel, a sequence is a bag per id. With `padded_length`, skipped ids fill each bag up to
// it.
Bags SequenceAsBags(const Bags& sequence, uint32_t padded_length, Arena& arena);

}  // namespace sparch
