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

// A request's features, validated and numbered as in the schema. The check stage fills it in. It
// points into the request and the arena.
class Inputs {
 public:
  // Checks the counts of candidates, and that each tensor's lengths, values and weights agree.
  absl::Status Read(const Schema& schema, const Request& request, const Limits& limits,
                    Arena& arena, Stats& stats);

  // Finds the bags of one step of the plan. Fails unless its feature was sent once, as request-only
  // or per-candidate as the model says, and with the weights that the model expects. With zero
  // candidates, a feature that only per-candidate outputs use may be left out, and has no bags.
  absl::Status FindBags(const Schema& schema, const Plan& plan, const Plan::Step& step,
                        Bags& bags) const;

  // Checks the dense features, which only a request that runs the head needs.
  absl::Status ReadDense(const Schema& schema, const Request& request);
  // Returns their values, in the order of Schema::dense.
  std::span<const float* const> dense() const { return dense_; }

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
  std::vector<const float*> dense_;
};

}  // namespace sparch
