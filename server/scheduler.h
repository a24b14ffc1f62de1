#pragma once

#include <cstddef>
#include <deque>

#include "absl/status/status.h"
#include "base/mutex.h"

namespace sparch::server {

// Lets a fixed number of jobs run at once, and keeps a bounded queue of the rest.
//
// It has no threads. A job runs on the thread that submits it if a slot is free, so an idle server
// has no hand-off; otherwise on the thread that frees a slot. With more submitting threads than
// slots, one is always left to read the network and refuse what does not fit. Thread-safe.
class Scheduler {
 public:
  class Job {
   public:
    virtual void Run() = 0;

   protected:
    virtual ~Job() = default;
  };

  struct Options {
    int slots = 1;
    size_t max_queued_jobs = 4096;
    size_t max_queued_bytes = size_t{1} << 30;
  };

  explicit Scheduler(const Options& options) : options_(options), free_slots_(options.slots) {}

  // RESOURCE_EXHAUSTED if the queue is full, in which case the job never runs.
  absl::Status Submit(Job& job, size_t bytes);

 private:
  struct Queued {
    Job* job;
    size_t bytes;
  };

  const Options options_;
  Mutex mutex_;
  int free_slots_ ABSL_GUARDED_BY(mutex_);
  std::deque<Queued> queue_ ABSL_GUARDED_BY(mutex_);
  size_t queued_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace sparch::server
