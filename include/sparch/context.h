// A request's deadline and cancellation, and the callbacks through which it waits and completes.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "sparch/limits.h"

namespace sparch {

// Called exactly once when asynchronous work ends. It may be called on any thread, and perhaps
// before the function that took it returns. A lambda that captures at most two pointers is stored
// without allocating.
using Done = std::function<void(absl::Status)>;

// Calls `start`, and blocks until the callback that it was given is called.
absl::Status Await(absl::FunctionRef<void(Done)> start);

// Arranges for a task to run soon on another thread. It must not block, and must not drop the task.
using Resume = std::function<void(std::function<void()> task)>;

struct Context {
  using Clock = std::chrono::steady_clock;
  enum class Priority : uint8_t { kOnline, kBatch };

  // Returns OK unless the deadline has passed or the request was cancelled.
  absl::Status Check() const {
    if (deadline != Clock::time_point::max() && Clock::now() >= deadline) {
      return absl::DeadlineExceededError("the request's deadline passed");
    }
    if (cancelled != nullptr && cancelled->load(std::memory_order_relaxed)) {
      return absl::CancelledError("the request was cancelled");
    }
    return absl::OkStatus();
  }

  // Long work calls this every few milliseconds, while it holds no lock.
  absl::Status Checkpoint() const {
    if (yield) yield();
    return Check();
  }

  Clock::time_point deadline = Clock::time_point::max();
  // Setting this flag cancels the request. It may be null, and must outlive the request.
  const std::atomic<bool>* cancelled = nullptr;
  // If set, these replace EngineOptions::limits for this request.
  std::optional<Limits> limits;
  // After the request has waited for a store, a GPU or an update, the rest of its computing is
  // passed to this. If it is empty, EngineOptions::defer is used.
  Resume resume;
  // Stores and GPUs serve online requests before batch ones.
  Priority priority = Priority::kOnline;
  // If set, it is called between the slices of long work, on any thread that works for the request.
  // It may run other requests on that thread before it returns.
  std::function<void()> yield;
};

}  // namespace sparch
