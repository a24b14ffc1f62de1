#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "sparch/v1/inference.pb.h"

namespace sparch::cli {

// Parses the JSON form of a request, or a list of them: see docs/api.md.
absl::StatusOr<v1::PredictRequest> ParseJsonRequest(const std::string& text,
                                                    const std::string& model);

}  // namespace sparch::cli
