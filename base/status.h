// Shorthands for errors that name their cause and their place.
#pragma once

#include <cerrno>
#include <system_error>

#include "absl/status/status.h"
#include "base/text.h"

namespace sparch {

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(Cat(parts...));
}

// The error `status`, with the place where it happened in front of its message.
template <typename... Parts>
absl::Status At(const absl::Status& status, const Parts&... place) {
  return {status.code(), Cat(place..., ": ", status.message())};
}

// The error that `errno` holds. Call it before anything else can change that.
inline absl::Status ErrnoError(std::string_view what) {
  const int code = errno;
  return {absl::ErrnoToStatusCode(code), Cat(what, ": ", std::generic_category().message(code))};
}

}  // namespace sparch
