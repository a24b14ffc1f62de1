#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "sparch/v1/inference.pb.h"

namespace sparch::cli {

inline constexpr size_t kMaxJsonBytes = size_t{1} << 30;

// Parses the JSON form of a request, or a list of them: see docs/api.md.
absl::StatusOr<v1::PredictRequest> ParseJsonRequest(const std::string& text,
                                                    const std::string& model);

}  // namespace sparch::cli
