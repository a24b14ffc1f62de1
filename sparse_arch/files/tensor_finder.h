#pragma once

#include <map>
#include <memory>
#include <string>

#include "sparch/v1/model_config.pb.h"
#include "sparse_arch/files/safetensors.h"
#include "sparse_arch/files/table_file.h"

namespace sparch {

// Returns the path of the regular file `name`, which must be in `folder` after links are followed.
absl::StatusOr<std::string> PathInside(const std::string& folder, std::string_view name);

// Reads the model.pbtxt of `folder`.
absl::StatusOr<std::string> ReadConfigText(const std::string& folder);

// Finds the tensors that a config names, and checks that they match it. It opens each file once.
class TensorFinder {
 public:
  explicit TensorFinder(std::string folder) : folder_(std::move(folder)) {}

  absl::StatusOr<TableFile> Find(const v1::TableConfig& config);
  absl::StatusOr<TableFile> Find(const v1::VectorConfig& config, std::string_view dtype);

 private:
  struct Opened {
    std::shared_ptr<const File> file;
    TensorIndex index;
  };
  struct Found {
    std::shared_ptr<const File> file;
    const StoredTensor* tensor = nullptr;
  };

  absl::StatusOr<Found> Locate(const std::string& file, const std::string& name);

  std::string folder_;
  std::map<std::string, Opened> opened_;
};

}  // namespace sparch
