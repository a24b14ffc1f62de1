#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/mutex.h"

namespace sparch {

// Lends idle cores to a loop. Callers and helpers together use at most the team's cores, so under
// load each caller runs its own loop with no hand-off. Thread-safe.
class ThreadTeam {
 public:
  explicit ThreadTeam(int cores);
  ~ThreadTeam();

  // Calls body(0) to body(count - 1), some perhaps on other threads, and waits for all of them.
  void For(uint32_t count, absl::FunctionRef<void(uint32_t)> body);

 private:
  struct Loop {
    absl::FunctionRef<void(uint32_t)> body;
    uint32_t count;
    uint32_t next = 0;
    int helpers = 0;
  };

  void Help();
  // Runs the next round of `loop`, which has one left. The lock is dropped meanwhile.
  void RunNext(Loop& loop, MutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int cores_;
  std::atomic<int> busy_ = 0;  // callers, and helpers that are in a round
  Mutex mutex_;
  std::condition_variable work_;
  std::condition_variable helper_left_;
  std::vector<Loop*> open_ ABSL_GUARDED_BY(mutex_);  // loops with rounds left
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> helpers_;
};

}  // namespace sparch
