// Finds the versions in a model repository.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "absl/status/statusor.h"

namespace sparch::server {

struct Listing {
  // The path of each version's folder, by model name and version.
  std::map<std::string, std::map<int64_t, std::string>> models;
  // The models whose folders could not be listed. Nothing is known about their versions.
  std::set<std::string> unreadable;
  // One message for each folder that looks like a model but cannot be served.
  std::set<std::string> problems;
};

// Lists `root`/<name>/<version>/. Names that start with a dot are left out, so that a version can
// be copied under one and then renamed.
absl::StatusOr<Listing> ListRepository(const std::string& root);

}  // namespace sparch::server
