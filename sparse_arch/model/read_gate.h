#pragma once

#include <chrono>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/mutex.h"
#include "sparch/context.h"

namespace sparch {

// A reader-writer lock whose readers never block their thread, and may leave on another one. The
// writer goes before any reader that arrives after it. Thread-safe.
class ReadGate {
 public:
  // Calls `entered` once the reader is inside: at once, or at the end of the Write in progress.
  void Enter(Done entered) {
    {
      const MutexLock lock(mutex_);
      if (writing_) return waiting_.push_back(std::move(entered));
      ++readers_;
    }
    entered(absl::OkStatus());
  }

  void Leave() {
    const MutexLock lock(mutex_);
    if (--readers_ == 0 && writing_) empty_.notify_one();
  }

  // Runs `change` once all readers have left. Returns false, without running it, if they take
  // longer than `timeout`. Only one thread at a time may call this.
  bool Write(std::chrono::milliseconds timeout, absl::FunctionRef<void()> change) {
    const auto end = std::chrono::steady_clock::now() + timeout;
    MutexLock lock(mutex_);
    writing_ = true;
    for (auto now = end - timeout; readers_ > 0 && now < end;
         now = std::chrono::steady_clock::now())
      lock.WaitFor(empty_, end - now);
    const bool empty = readers_ == 0;
    if (empty) lock.Without(change);
    writing_ = false;
    readers_ += waiting_.size();
    lock.Without([admitted = std::exchange(waiting_, {})] {
      for (const Done& entered : admitted) entered(absl::OkStatus());
    });
    return empty;
  }

 private:
  Mutex mutex_;
  std::condition_variable empty_;
  size_t readers_ ABSL_GUARDED_BY(mutex_) = 0;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<Done> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparch
