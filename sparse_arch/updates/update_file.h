// An update as a safetensors file.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/updates/update.h"

namespace sparch {

// What a publisher adds. A file that has not been published may have any of it.
struct UpdateStamp {
  std::string base;
  std::string checksum;
  int64_t published_ms = 0;  // since 1970
};

// What updates of this folder are stamped with: its fingerprint, and with it the checksum of each
// table that the config gives none. Those that are not in `known`, by position, are read for it.
absl::StatusOr<std::string> BaseFingerprint(const ModelFolder& folder,
                                            const std::map<size_t, std::string>& known = {});

// OUT_OF_RANGE if the file is past the limit.
absl::StatusOr<UpdateStamp> ReadUpdateStamp(const File& file);

// Checks all but the stamp's base, and quantises rows that come as floats.
absl::StatusOr<Update> ReadUpdate(const File& file, const ModelFolder& folder);

// Writes a new file, stamped, and syncs it.
absl::Status WriteUpdate(const std::string& path, const Schema& schema, const std::string& base,
                         const Update& update);

}  // namespace sparch
