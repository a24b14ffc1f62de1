// What the stores share in starting a fetch.
#pragma once

#include <utility>

#include "base/thread_priority.h"
#include "sparch/context.h"
#include "sparse_arch/memory/out_of_memory.h"

namespace sparch {

// Calls `start`, which returns a Status. It either hands `done` on and leaves it null, or else
// `done` is called with that status. So `done` is called exactly once, even if an allocation fails.
template <typename Start>
void StartOrFinish(Done& done, const Start& start) {
  absl::Status status = CatchOutOfMemory(start);
  if (done) std::exchange(done, nullptr)(std::move(status));
}

// Stores have low-priority threads for batch requests, and normal ones for the rest. Each is
// started by the first caller that needs it, so a low-priority caller, such as a loader, counts as
// batch.
inline bool UsesBatchThreads(const Context& context) {
  return context.priority == Context::Priority::kBatch || HasLowPriority();
}

}  // namespace sparch
