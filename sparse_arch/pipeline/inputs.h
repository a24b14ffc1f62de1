// The check stage: the one place where a request's shape is validated.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/pool_task.h"
#include "sparch/limits.h"
#include "sparch/request.h"
#include "sparch/result.h"
#include "sparse_arch/memory/arena.h"
#include "sparse_arch/plan/plan.h"

namespace sparch {

// A request's features, by the model's numbering. It points into the request and the arena.
class Inputs {
 public:
  // Checks the counts, and that each tensor agrees with itself. Ids are left to Resolve.
  absl::Status Read(const Schema& schema, const Request& request, const Limits& limits,
                    Arena& arena, Stats& stats);

  // False if its feature was not sent, and no output has a row for it.
  bool IsNeeded(const Schema& schema, const Plan& plan, const Plan::Step& step) const;

  // The bags of a lookup that is to run. Fails unless its feature was sent once, on the right
  // side, and with the weights that the model expects.
  absl::Status BagsFor(const Schema& schema, const Lookup& lookup, Bags& bags) const;

  uint32_t requests() const { return static_cast<uint32_t>(first_candidates_.size() - 1); }
  uint32_t candidates() const { return first_candidates_.back(); }
  // Request r has candidates [first_candidates()[r], first_candidates()[r + 1]).
  const uint32_t* first_candidates() const { return first_candidates_.data(); }

 private:
  struct Sent {
    Bags bags;
    uint32_t copies = 0;
    bool request_only = false;
  };

  absl::Status ReadCounts(const Request& request, const Limits& limits, Arena& arena);
  absl::Status ReadTensor(const Schema& schema, const KeyedJagged& tensor, bool request_only,
                          Arena& arena, Stats& stats);

  std::span<uint32_t> first_candidates_;
  std::vector<Sent> features_;
};

}  // namespace sparch
