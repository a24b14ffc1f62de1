#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "sparch/v1/inference.pb.h"

namespace sparch::cli {

inline constexpr size_t kMaxJsonBytes = size_t{1} << 30;

// What is wrong with `text` as JSON, if anything. It needs no model, and so no server.
std::optional<std::string> FindJsonSyntaxError(const std::string& text);

// Parses the JSON form of a request, or a list of them: see docs/api.md. `model` gives the name,
// and says which features are dense.
absl::StatusOr<v1::PredictRequest> ParseJsonRequest(const std::string& text,
                                                    const v1::ModelMetadata& model);

}  // namespace sparch::cli
