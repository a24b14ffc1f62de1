#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "sparse_arch/files/model_folder.h"

namespace sparch::cli {

// A new model folder that is an old one with some changes. It holds only a few rows at a time.
struct ModelCopy {
  // Makes each new row from the old one.
  struct Rewrite {
    RowFormat format;
    size_t stride;
    std::function<absl::Status(int64_t row, const std::byte* from, std::byte* to)> make;
  };

  struct IdMapContents {
    std::vector<int64_t> ids;
    std::vector<int64_t> rows;
  };

  // About how many it writes.
  uint64_t bytes() const;

  // Fills `folder`, which exists, and returns its golden requests. With `renew_golden`, their
  // answers are worked out anew, once the old ones are found to be right for `source`.
  absl::StatusOr<v1::GoldenRequests> Write(const std::string& folder, bool renew_golden) const;

  const ModelFolder& source;
  // Tensors that it no longer needs are left out. Their names and checksums are filled in.
  v1::ModelConfig config = source.config;
  // These two are by the table's position.
  std::map<size_t, Rewrite> rewrites;
  std::map<size_t, IdMapContents> id_maps;
  std::optional<std::string> head;
  v1::GoldenRequests golden = source.golden;
};

// For a copy that would leave updates behind: it refuses a folder that has any.
absl::StatusOr<ModelFolder> OpenWithoutUpdates(const std::string& path);

}  // namespace sparch::cli
