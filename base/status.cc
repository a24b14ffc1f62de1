#include "base/status.h"

#include <cerrno>
#include <system_error>

namespace sparch {

absl::Status WithPrefix(const absl::Status& status, const std::string& prefix) {
  absl::Status prefixed(status.code(), Cat(prefix, status.message()));
  status.ForEachPayload(
      [&](absl::string_view name, const absl::Cord& value) { prefixed.SetPayload(name, value); });
  return prefixed;
}

absl::Status ErrnoError(std::string_view what) {
  const int code = errno;
  return {absl::ErrnoToStatusCode(code), Cat(what, ": ", std::generic_category().message(code))};
}

}  // namespace sparch
