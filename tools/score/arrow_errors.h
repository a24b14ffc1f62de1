// Arrow has its own status and result, and Parquet throws as well. Within the two files that use
// them, all become exceptions, which Guard turns back.
#pragma once

#include <arrow/result.h>

#include <stdexcept>

#include "absl/status/statusor.h"
#include "base/status.h"

namespace sparch::score {

inline void Must(const arrow::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <typename T>
T Must(arrow::Result<T> result) {
  Must(result.status());
  return std::move(result).ValueUnsafe();
}

template <typename Work>
auto Guard(const std::string& place, const Work& work) -> absl::StatusOr<decltype(work())> try {
  return work();
} catch (const std::exception& error) {
  return Invalid(place, ": ", Escape(error.what()));
}

}  // namespace sparch::score
