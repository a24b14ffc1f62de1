// The backward pass, from the gradients of a request's outputs to the gradients of table rows.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "sparch/request.h"
#include "sparse_arch/model/model.h"

namespace sparch {

struct RowGradients {
  size_t table = 0;
  std::vector<int64_t> rows;  // ascending and distinct
  std::vector<float> values;  // `dim` values for each row
};

// `gradients` holds the gradients of the request's outputs, concatenated. The result has an entry
// for each mutable table that the request reads. Other tables are frozen. `memory` grows by the
// size of the result. All else comes from the model's scratch memory, and throws if that has no
// room.
absl::StatusOr<std::vector<RowGradients>> Backward(const Model& model, const Request& request,
                                                   std::span<const float> gradients,
                                                   const Context& context, Reservation& memory);

}  // namespace sparch
