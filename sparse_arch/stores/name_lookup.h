// Finds the address of a host without making the caller wait for a name server.
#pragma once

#include <functional>
#include <future>
#include <string>

#include "absl/status/statusor.h"

namespace sparch {

// Returns the numeric address of a host. It may block for long.
using Resolver = std::function<absl::StatusOr<std::string>(const std::string& host)>;

// The system's resolver. It prefers IPv4.
absl::StatusOr<std::string> ResolveHost(const std::string& host);

// The result is ready at once if `host` is numeric. Otherwise `resolve` runs on a thread of its
// own, which nothing waits for, and which calls `on_ready` at the end.
std::future<absl::StatusOr<std::string>> LookUpHost(const std::string& host,
                                                    const Resolver& resolve,
                                                    std::function<void()> on_ready);

}  // namespace sparch
