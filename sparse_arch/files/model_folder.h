#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sparse_arch/files/table_file.h"
#include "sparse_arch/plan/schema.h"

namespace sparch {

// A model folder, with everything checked that can be without reading a row.
struct ModelFolder {
  static absl::StatusOr<ModelFolder> Open(const std::string& path);

  Schema schema;
  std::vector<TableFile> tables;  // in the order of schema.tables
};

// The name that the model in `path` goes by: the folder's own.
std::string ModelName(const std::string& path);

}  // namespace sparch
