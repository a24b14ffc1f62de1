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
class LaunchQueue {
 public:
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

  // Each thread reuses one of these for all its launches.
  struct Scratch {
    std::vector<Job> jobs;
    std::vector<const Work*> works;
  };

  LaunchQueue(GpuOptions options, std::vector<std::unique_ptr<Slot>> slots)
      : options_(std::move(options)), free_slots_(std::move(slots)) {
    waiting_.reserve(options_.max_waiting);
  }

  void RunThread(Scratch scratch);
  void TakeJobs(std::vector<Job>& jobs) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Sets each job's status.
  void RunJobs(Slot& slot, Scratch& scratch);
  absl::Status Recover(const Slot& slot, absl::Status failure);

  const GpuOptions options_;
  Mutex mutex_;
  std::condition_variable can_launch_;
  std::condition_variable not_full_;
  std::vector<Job> waiting_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<Slot>> free_slots_ ABSL_GUARDED_BY(mutex_);
  absl::Status broken_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace sparch::cuda
