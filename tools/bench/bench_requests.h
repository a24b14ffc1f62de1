// The requests that `sparch bench` sends, round and round.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "sparch/v1/inference.pb.h"
#include "tools/cli/commands.h"

namespace sparch::cli {

// Those of options.file, or else ones with uniform ids for every feature of `model`.
absl::StatusOr<std::vector<v1::PredictRequest>> MakeBenchRequests(const BenchOptions& options,
                                                                  const v1::ModelMetadata& model);

}  // namespace sparch::cli
