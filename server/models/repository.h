// Finding model versions on disk.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace sparch::server {

struct Listing {
  // Model folders, by name and version.
  std::map<std::string, std::map<int64_t, std::string>> models;
  // Models whose versions could not be listed, so that nothing is known of them.
  std::set<std::string> unreadable;
  // What looks like a model, but cannot be served as one, and why.
  std::vector<std::string> problems;
};

// Lists `root`/<name>/<version>/. Names that start with a dot are left out, so that a version can
// be copied under one and then renamed.
absl::StatusOr<Listing> ListRepository(const std::string& root);

}  // namespace sparch::server
