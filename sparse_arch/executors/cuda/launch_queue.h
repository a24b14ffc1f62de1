#pragma once

#include <condition_variable>
#include <memory>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "sparch/devices.h"
#include "sparse_arch/executors/cuda/slot.h"
#include "sparse_arch/executors/executor.h"

namespace sparch::cuda {

// Gives each slot, as soon as it is free, all the waiting requests that fit. So requests share a
// launch only under load, and nothing waits on a timer. Thread-safe.
//
// Online requests go first, and share no launch with batch ones. Batch requests leave one slot
// free, if there are several, and get a launch after at most kMaxOnlineTurns online ones.
class LaunchQueue {
 public:
  static constexpr int kMaxOnlineTurns = 16;

  static std::shared_ptr<LaunchQueue> Start(GpuOptions options,
                                            std::vector<std::unique_ptr<Slot>> slots);

  // Waits for work in flight, then ends the threads and frees the slots. A completion callback may
  // call this, because each thread keeps the queue alive.
  void Stop();

  // Implements Executor::Pool.
  void Submit(const Work& work, const Context& context, Done done);

 private:
  struct Job {
    const Work* work;
    const Context* context;
    LaunchSize size;
    Done done;
    absl::Status status;
  };

  // The requests of one priority.
  struct Lane {
    std::vector<Job> waiting;
    int launches = 0;  // in flight
  };

  // Each thread reuses one of these for all its launches.
  struct Scratch {
    std::vector<Job> jobs;
    std::vector<const Work*> works;
  };

  LaunchQueue(GpuOptions options, std::vector<std::unique_ptr<Slot>> slots)
      : options_(std::move(options)), free_slots_(std::move(slots)) {
    online_.waiting.reserve(options_.max_waiting);
    batch_.waiting.reserve(options_.max_waiting);
  }

  // Takes `done` only if it succeeds.
  absl::Status Enqueue(const Work& work, const Context& context, Done& done);
  void RunThread(Scratch scratch);
  bool has_waiting() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !online_.waiting.empty() || !batch_.waiting.empty();
  }
  // Returns the lane that may launch now, or null.
  Lane* NextLane() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Takes the waiting jobs that are not to run, with the reason as their status.
  void TakeFailedJobs(std::vector<Job>& jobs) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Takes a slot and the lane's first jobs, runs them without the lock, and sets their status.
  void LaunchNext(Lane& lane, Scratch& scratch, MutexLock& lock)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Recover(const Slot& slot, absl::Status failure);

  const GpuOptions options_;
  Mutex mutex_;
  std::condition_variable can_launch_;
  std::condition_variable not_full_;
  Lane online_ ABSL_GUARDED_BY(mutex_);
  Lane batch_ ABSL_GUARDED_BY(mutex_);
  // Counts the online launches for which batch requests have waited, with none of theirs in flight.
  int online_turns_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::unique_ptr<Slot>> free_slots_ ABSL_GUARDED_BY(mutex_);
  absl::Status broken_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace sparch::cuda
