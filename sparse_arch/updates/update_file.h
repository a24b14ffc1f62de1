// Reads and writes an update as a safetensors file.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/updates/update.h"

namespace sparch {

class Reservation;

// The metadata that publishing adds to an update. An unpublished file may lack any of it.
struct UpdateStamp {
  std::string base;
  std::string checksum;
  int64_t published_ms = 0;  // Milliseconds since the Unix epoch.
};

// Identifies the base model that updates apply to. It hashes the model's fingerprint with the
// checksum of each table that has none in the config. `known` gives such checksums by table index,
// and the other tables are read to compute theirs.
absl::StatusOr<std::string> BaseFingerprint(const ModelFolder& folder,
                                            const std::map<size_t, std::string>& known = {});

// Returns OUT_OF_RANGE if the file is over the size limit.
absl::StatusOr<UpdateStamp> ReadUpdateStamp(const File& file);

// Validates everything except the stamp's base, and converts float rows to the table's format.
absl::StatusOr<Update> ReadUpdate(const File& file, const ModelFolder& folder);

// Calls ReadUpdate, but first adds all that it will take to `memory`, or returns
// RESOURCE_EXHAUSTED. Keep `memory` for as long as the result.
absl::StatusOr<Update> ReadReservedUpdate(const File& file, const ModelFolder& folder,
                                          Reservation& memory);

// Creates the file, with a stamp, and syncs it to disk.
absl::Status WriteUpdate(const std::string& path, const Schema& schema, const std::string& base,
                         const Update& update);

}  // namespace sparch
