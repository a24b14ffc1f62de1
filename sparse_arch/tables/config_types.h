// Converts between the config's types and the engine's.
#pragma once

#include <string>

#include "sparch/v1/model_config.pb.h"
#include "sparse_arch/tables/table_info.h"

namespace sparch {

// Returns a string that is equal for all configs that name the same tensor.
inline std::string TensorId(const v1::VectorConfig& config) {
  return config.file() + '\0' + config.tensor() + '\0' + config.checksum();
}

// The config's enums and the engine's have the same order. The format must not be unspecified.
constexpr RowFormat FromProto(v1::RowFormat format) { return static_cast<RowFormat>(format - 1); }
constexpr v1::RowFormat ToProto(RowFormat format) {
  return static_cast<v1::RowFormat>(static_cast<int>(format) + 1);
}
constexpr OutOfRange FromProto(v1::OutOfRange rule) { return static_cast<OutOfRange>(rule); }
constexpr v1::OutOfRange ToProto(OutOfRange rule) { return static_cast<v1::OutOfRange>(rule); }

}  // namespace sparch
