#pragma once

#include <span>
#include <vector>

#include "tools/score/features.h"
#include "tools/score/scorer.h"

namespace sparch::score {

// Holds some rows and their outputs.
struct Block {
  struct Values {
    std::span<const float> Row(size_t index) const {
      return std::span(floats).subspan(starts[index], starts[index + 1] - starts[index]);
    }

    std::vector<size_t> starts = {0};
    std::vector<float> floats;
  };

  Rows rows;
  std::vector<uint32_t> scored;  // These are the rows without errors.
  std::vector<Values> outputs;   // Each output in the layout has values for those rows.
};

// Scores the rows that have no errors. A rejected request is halved until it passes or is a single
// row, which then gets an error. With `stop_at_error`, rows after an error may be left unscored.
absl::Status ScoreBlock(const Layout& layout, Features& features, Scorer& scorer,
                        bool stop_at_error, Block& block);

}  // namespace sparch::score
