// What every stage of a run carries, and how it reports back.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "sparse_arch/limits.h"

namespace sparch {

// Called exactly once when a stage ends: on any thread, perhaps before the call that took it
// returns. A lambda that captures at most two pointers is stored without allocating.
using Done = std::function<void(absl::Status)>;

// Starts a stage, and waits for its end.
absl::Status Await(absl::FunctionRef<void(Done)> start);

struct Context {
  using Clock = std::chrono::steady_clock;

  // OK while the work is still wanted.
  absl::Status Check() const {
    if (deadline != Clock::time_point::max() && Clock::now() >= deadline) {
      return absl::DeadlineExceededError("the request's deadline passed");
    }
    if (cancelled != nullptr && cancelled->load(std::memory_order_relaxed)) {
      return absl::CancelledError("the request was cancelled");
    }
    return absl::OkStatus();
  }

  Clock::time_point deadline = Clock::time_point::max();
  // Optional. Must outlive the run.
  const std::atomic<bool>* cancelled = nullptr;
  // Instead of the engine's.
  std::optional<Limits> limits;
};

}  // namespace sparch
