// The data that errors carry beside their message, so that no caller has to parse the text.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"

namespace sparch {

struct ErrorDetails {
  bool operator==(const ErrorDetails&) const = default;

  // The feature that is at fault, or empty if the error is not about one feature.
  std::string feature;
  // The bag that is at fault. This is the position of a candidate among all candidates, or for a
  // request-only feature the position of a ranking request.
  std::optional<int64_t> bag;
  // True if the same request may succeed later, or on another server.
  bool retryable = false;
};

// Reads the details of an error from the engine or from the client. A status without any has the
// default values.
ErrorDetails GetErrorDetails(const absl::Status& status);

// Returns `status` with `details` attached as a payload. An OK status stays as it is.
absl::Status WithErrorDetails(absl::Status status, const ErrorDetails& details);

}  // namespace sparch
