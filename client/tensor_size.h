#pragma once

#include <cstddef>
#include <optional>

#include "absl/status/status.h"
#include "sparch/v1/inference.pb.h"

namespace sparch::client {

// Returns the size that the tensor's type and shape say, unless they make no sense.
std::optional<size_t> DataBytes(const v1::Tensor& tensor);

// Fails unless `bytes` is that size.
absl::Status CheckSize(const v1::Tensor& tensor, size_t bytes);

}  // namespace sparch::client
