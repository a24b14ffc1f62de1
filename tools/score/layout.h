// Decides which columns a job reads, which features they hold, and which columns it writes.
#pragma once

#include <string>
#include <vector>

#include "sparch/v1/model_metadata.pb.h"
#include "tools/score/options.h"
#include "tools/score/rows.h"

namespace sparch::score {

struct Layout {
  static absl::StatusOr<Layout> Make(const v1::ModelMetadata& model, const Options& options);

  // `columns`, `weights` and `kept` hold indexes into `wanted`.
  struct Feature {
    std::string name;
    bool request_only = false;
    bool weighted = false;
    std::vector<float> defaults;  // Only a dense feature has these, one for each value.
    std::vector<size_t> columns;
    std::vector<size_t> weights;
  };

  struct Output {
    std::string name;
    bool request_only = false;
    bool sequence = false;
    int depth = 0;  // 0 is a number, 1 a list of `width` numbers, and 2 a list of such lists.
    size_t width = 1;
  };

  std::vector<WantedColumn> wanted;
  std::vector<Feature> features;
  std::set<std::string> feature_columns;  // See ReadOptions.
  std::vector<size_t> kept;
  std::vector<Output> outputs;
  // Only this many rows are scored at a time, so that their outputs stay small.
  size_t block_rows = 0;
};

}  // namespace sparch::score
