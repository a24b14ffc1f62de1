// Reads and writes model.pbtxt.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "sparch/v1/model_config.pb.h"
#include "sparse_arch/tables/config_types.h"

namespace sparch {

inline constexpr std::string_view kConfigFile = "model.pbtxt";
inline constexpr std::string_view kDefaultTableFile = "tables.safetensors";

// Checks the syntax, the format version and the enums. CompileSchema checks the meaning.
absl::StatusOr<v1::ModelConfig> ParseConfig(const std::string& text);

// Returns the oldest format version that has every field that `config` uses.
uint32_t OldestFormatVersion(const v1::ModelConfig& config);

// Returns those of the head, the item graph and the id graph that the model has.
std::vector<const v1::HeadConfig*> ListGraphs(const v1::ModelConfig& config);

// Creates model.pbtxt in `folder`.
absl::Status WriteConfig(const std::string& folder, const v1::ModelConfig& config);

}  // namespace sparch
