// Finds and reads the files of an update log, for those who follow it and those who publish to it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "absl/functional/function_ref.h"
#include "sparse_arch/updates/update_file.h"

namespace sparch {

std::string LogFolder(const std::string& folder);
std::string UpdatePath(const ModelFolder& folder, int64_t sequence);

// Calls `visit` with every entry of the log of the model in `folder`. A missing log is empty.
absl::Status ListLog(const std::string& folder,
                     absl::FunctionRef<void(const std::filesystem::path&)> visit);

// Opens an update and reads only its header. Fails if it was not published for `base`.
absl::StatusOr<File> OpenPublished(const ModelFolder& folder, const std::string& base,
                                   int64_t sequence, UpdateStamp& stamp);

// Calls OpenPublished, and then ReadReservedUpdate.
absl::StatusOr<Update> ReadPublished(const ModelFolder& folder, const std::string& base,
                                     int64_t sequence, UpdateStamp& stamp, Reservation& memory);

// Returns a publisher's error, given the `error` of reading an update that is already in the log.
absl::Status CannotPublishAfter(const ModelFolder& folder, int64_t sequence,
                                const absl::Status& error);

}  // namespace sparch
