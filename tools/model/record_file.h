// Writes and reads the records of a catalog, with only a few of them in memory at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "sparse_arch/files/model_folder.h"

namespace sparch::tools {

inline constexpr std::string_view kCatalogFile = "catalog.safetensors";

using TakeRecord = absl::FunctionRef<void(std::span<const uint32_t> record)>;
// Passes on every record of a catalog, or fails.
using RecordStream = std::function<absl::Status(TakeRecord take)>;

// Creates kCatalogFile in `folder`, and sets the `records` and `items` of `config`. It needs room
// for a second copy meanwhile.
absl::Status WriteRecords(const std::string& folder, const RecordStream& records,
                          v1::CatalogConfig& config);

// Passes on the records of the folder's base. Only at the end are they known to match their
// checksum.
absl::Status ReadRecords(const ModelFolder& folder, TakeRecord take);

}  // namespace sparch::tools
