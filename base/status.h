// Shorthands for errors that name their cause and their place.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "base/text.h"

namespace sparch {

absl::Status WithPrefix(const absl::Status& status, const std::string& prefix);

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(Cat(parts...));
}

// Returns the error `status` with the place where it happened in front of its message. Its
// payloads are kept.
template <typename... Parts>
absl::Status At(const absl::Status& status, const Parts&... place) {
  return WithPrefix(status, Cat(place..., ": "));
}

// Returns the error that `errno` holds. Call it before anything else can change that.
absl::Status ErrnoError(std::string_view what);

}  // namespace sparch
