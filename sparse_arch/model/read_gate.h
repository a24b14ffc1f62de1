#pragma once

#include <chrono>
#include <functional>
#include <utility>
#include <vector>

#include "base/mutex.h"

namespace sparch {

// Keeps readers apart from one writer, which goes before any reader that comes after it. A reader
// never blocks its thread, and may leave on another. Thread-safe.
class ReadGate {
 public:
  using Resume = std::function<void()>;

  // True if the reader is in. Otherwise Write returns `resume`, and it is in from then on.
  bool Enter(Resume resume) {
    const MutexLock lock(mutex_);
    if (writing_) {
      parked_.push_back(std::move(resume));
    } else {
      ++readers_;
    }
    return !writing_;
  }

  void Leave() {
    const MutexLock lock(mutex_);
    if (--readers_ == 0 && writing_) empty_.notify_one();
  }

  // Runs `change` once no reader is in, unless that takes longer than `patience`. One thread at a
  // time calls it, and runs what it returns.
  template <typename Change>
  [[nodiscard]] std::vector<Resume> Write(std::chrono::milliseconds patience,
                                          const Change& change) {
    const auto end = std::chrono::steady_clock::now() + patience;
    MutexLock lock(mutex_);
    writing_ = true;
    for (auto now = end - patience; readers_ > 0 && now < end;
         now = std::chrono::steady_clock::now())
      lock.WaitFor(empty_, end - now);
    if (readers_ == 0) lock.Without(change);
    writing_ = false;
    readers_ += parked_.size();
    return std::exchange(parked_, {});
  }

 private:
  Mutex mutex_;
  std::condition_variable empty_;
  size_t readers_ ABSL_GUARDED_BY(mutex_) = 0;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<Resume> parked_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparch
