// Which columns a job reads, as which features, and which it writes.
#pragma once

#include <string>
#include <vector>

#include "sparch/v1/model_metadata.pb.h"
#include "tools/score/options.h"
#include "tools/score/rows.h"

namespace sparch::score {

struct Layout {
  static absl::StatusOr<Layout> Make(const v1::ModelMetadata& model, const Options& options);

  // Numbers are positions in `wanted`.
  struct Feature {
    std::string name;
    bool request_only = false;
    bool weighted = false;
    std::vector<float> defaults;  // of a dense feature, one for each of its values
    std::vector<size_t> columns;
    std::vector<size_t> weights;
  };

  struct Output {
    std::string name;
    bool request_only = false;
    bool sequence = false;
    int depth = 0;  // 0 for a number, 1 for a list of `width`, and 2 for a list of those
    size_t width = 1;
  };

  std::vector<Wanted> wanted;
  std::vector<Feature> features;
  std::set<std::string> feature_columns;  // as in ReadOptions
  std::vector<size_t> kept;
  std::vector<Output> outputs;
  // How many rows to score at a time, so that their outputs stay small.
  size_t block_rows = 0;
};

}  // namespace sparch::score
