// The plan, run backwards: from the gradients of a request's outputs to those of its rows.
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
  std::vector<float> values;  // the table's dim for each
};

// `gradients` has those of the request's outputs, one after the other. The result has each mutable
// table that the request reads a row of; the others are frozen.
absl::StatusOr<std::vector<RowGradients>> Backward(const Model& model, const Request& request,
                                                   std::span<const float> gradients);

}  // namespace sparch
