#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/updates/update.h"

namespace sparch {

struct UpdateTensor {
  std::string dtype;
  std::vector<uint64_t> shape;
  std::span<const std::byte> bytes;  // as many as the shape says, and perhaps unaligned
};
using UpdateTensors = std::map<std::string, UpdateTensor>;

// The update that a file's tensors make to the folder's model, or what is wrong with them.
absl::StatusOr<Update> CheckUpdate(const UpdateTensors& tensors, const ModelFolder& folder);

}  // namespace sparch
