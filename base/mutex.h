// std::mutex with lock annotations, which Clang checks. Unlike the distributions' absl::Mutex,
// it is understood by ThreadSanitizer and has no deadlock detector on its fast path.
#pragma once

#include <condition_variable>
#include <mutex>

#include "absl/base/thread_annotations.h"

namespace sparch {

class ABSL_LOCKABLE Mutex {
 private:
  friend class MutexLock;
  std::mutex mutex_;
};

class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : lock_(mutex.mutex_) {}
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() ABSL_UNLOCK_FUNCTION() = default;

  // The wait can end spuriously, so call this in a loop.
  void Wait(std::condition_variable& condition) { condition.wait(lock_); }

  template <typename Duration>
  void WaitFor(std::condition_variable& condition, Duration timeout) {
    condition.wait_for(lock_, timeout);
  }

  // Releases the lock while `work` runs.
  template <typename Work>
  void Without(const Work& work) {
    lock_.unlock();
    work();
    lock_.lock();
  }

 private:
  std::unique_lock<std::mutex> lock_;
};

}  // namespace sparch
