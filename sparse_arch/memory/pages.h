#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"

namespace sparch {

// An owned block of memory, aligned to at least 64 bytes.
using Memory = std::shared_ptr<std::byte>;

// Zeroed memory straight from the kernel, which goes straight back. Every whole 2 MiB of it is on
// a transparent huge page where the system allows: random row reads would otherwise miss the TLB.
absl::StatusOr<Memory> AllocatePages(size_t bytes);

}  // namespace sparch
