#pragma once

#include <span>
#include <vector>

#include "tools/score/features.h"
#include "tools/score/scorer.h"

namespace sparch::score {

// Rows with their outputs.
struct Block {
  struct Values {
    std::span<const float> Row(size_t index) const {
      return std::span(floats).subspan(starts[index], starts[index + 1] - starts[index]);
    }

    std::vector<size_t> starts = {0};
    std::vector<float> floats;
  };

  Rows rows;
  std::vector<uint32_t> scored;  // the rows without faults
  std::vector<Values> outputs;   // in the layout's order, for each of those
};

// Scores the rows that have no faults. What the model refuses is halved until it fits, or is one
// row, which then has a fault. With `first_fault_only` it may stop there.
absl::Status ScoreBlock(const Layout& layout, Features& features, Scorer& scorer,
                        bool first_fault_only, Block& block);

}  // namespace sparch::score
