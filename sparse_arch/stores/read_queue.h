#pragma once

#include <cstddef>
#include <functional>
#include <list>

#include "base/mutex.h"
#include "sparch/context.h"

namespace sparch {

// Threads that run jobs of many short steps. Jobs take turns step by step, so a long one delays no
// other. The threads start with the first job and never end, because a job's `done` may free the
// last table. So a queue is never destroyed. Thread-safe.
class ReadQueue {
 public:
  struct Job {
    size_t steps = 1;
    size_t max_threads = 1;
    // Runs the step with this index. After an error no further step starts.
    std::function<absl::Status(size_t)> run;
  };

  // With a positive `niceness`, the threads call SetLowPriority.
  ReadQueue(size_t threads, int niceness) : max_threads_(threads), niceness_(niceness) {}
  ~ReadQueue() = delete;

  // Takes `done`, and leaves it null, unless it fails or throws std::bad_alloc.
  absl::Status Add(Job job, Done& done);

  bool idle() const;

 private:
  struct Entry {
    bool has_step() const { return next < job.steps && status.ok(); }
    bool is_ready() const { return has_step() && threads < job.max_threads; }

    Job job;
    Done done;
    size_t next = 0;
    size_t threads = 0;
    absl::Status status;
  };

  absl::Status StartThreads() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunThread();
  void RunStep(MutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const size_t max_threads_;
  const int niceness_;
  mutable Mutex mutex_;
  std::condition_variable has_work_;
  size_t threads_ ABSL_GUARDED_BY(mutex_) = 0;
  // Entries are spliced between these two, so the threads allocate nothing.
  std::list<Entry> ready_ ABSL_GUARDED_BY(mutex_);
  std::list<Entry> busy_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparch
