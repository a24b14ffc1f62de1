// Turns a failed allocation into an error for the one request or update that needed it.
#pragma once

#include <new>
#include <utility>

#include "absl/status/status.h"

namespace sparch {

// An allocator that cannot return a status throws this when its limit has no room.
struct OutOfMemory : std::bad_alloc {
  explicit OutOfMemory(absl::Status refusal) : status(std::move(refusal)) {}

  absl::Status status;
};

// Calls `work`, which returns a Status or a StatusOr.
template <typename Work>
auto CatchOutOfMemory(const Work& work) -> decltype(work()) {
  try {
    return work();
  } catch (const OutOfMemory& error) {
    return error.status;
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the server is out of memory");
  }
}

}  // namespace sparch
