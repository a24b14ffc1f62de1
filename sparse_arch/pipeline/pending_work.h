#pragma once

#include <atomic>
#include <functional>
#include <utility>

#include "base/mutex.h"
#include "sparch/context.h"

namespace sparch {

// Counts the asynchronous operations that a stage has started, and keeps the first error.
// Thread-safe.
class PendingWork {
 public:
  // `on_done` is called if the last operation ends after the stage has returned.
  explicit PendingWork(std::function<void()> on_done) : on_done_(std::move(on_done)) {}

  void BeginStage() { count_ = 1; }

  // Returns the callback for one more operation.
  Done Add() {
    ++count_;
    return [this](absl::Status status) {
      if (EndOne(std::move(status))) on_done_();
    };
  }

  // Returns true if every operation has already ended. Otherwise another thread may go on with the
  // request at any moment, so the caller must not touch it again.
  bool EndStage(absl::Status status) { return EndOne(std::move(status)); }

  // Returns the outcome of a stage that has ended, and clears it.
  absl::Status TakeStatus() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return std::exchange(first_error_, absl::OkStatus());
  }

 private:
  bool EndOne(absl::Status status) {
    if (!status.ok()) {
      const MutexLock lock(mutex_);
      first_error_.Update(std::move(status));
    }
    return --count_ == 0;
  }

  const std::function<void()> on_done_;
  std::atomic<int> count_ = 0;
  Mutex mutex_;
  absl::Status first_error_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparch
