// Reading model.pbtxt, and the correspondence between its enums and the engine's.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/row_format.h"
#include "sparch/v1/model_config.pb.h"
#include "sparse_arch/tables/table_info.h"

namespace sparch {

inline constexpr std::string_view kConfigFile = "model.pbtxt";
inline constexpr std::string_view kDefaultTableFile = "tables.safetensors";

// Checks the syntax, the format's version and that every enum is known. Schema checks the meaning.
absl::StatusOr<v1::ModelConfig> ParseConfig(const std::string& text);

// Writes a new model.pbtxt in `folder`.
absl::Status WriteConfig(const std::string& folder, const v1::ModelConfig& config);

// The same for all that name the same tensor.
inline std::string TensorId(const v1::VectorConfig& config) {
  return config.file() + '\0' + config.tensor() + '\0' + config.checksum();
}

// Both sides list their values in the same order. The format must be specified.
constexpr RowFormat FromProto(v1::RowFormat format) { return static_cast<RowFormat>(format - 1); }
constexpr v1::RowFormat ToProto(RowFormat format) {
  return static_cast<v1::RowFormat>(static_cast<int>(format) + 1);
}
constexpr OutOfRange FromProto(v1::OutOfRange rule) { return static_cast<OutOfRange>(rule); }
constexpr v1::OutOfRange ToProto(OutOfRange rule) { return static_cast<v1::OutOfRange>(rule); }

}  // namespace sparch
