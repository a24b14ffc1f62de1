#include "server/scheduler.h"

#include "base/text.h"

namespace sparch::server {

absl::Status Scheduler::Submit(Job& job, size_t bytes) {
  MutexLock lock(mutex_);
  if (free_slots_ == 0) {
    if (queue_.size() >= options_.max_queued_jobs ||
        bytes > options_.max_queued_bytes - queued_bytes_) {
      return absl::ResourceExhaustedError(Cat("the server is overloaded: ", queue_.size(),
                                              " requests of ", FormatBytes(queued_bytes_),
                                              " are waiting"));
    }
    queue_.push_back({&job, bytes});
    queued_bytes_ += bytes;
    return absl::OkStatus();
  }
  --free_slots_;
  lock.Without([&] { job.Run(); });
  while (!queue_.empty()) {
    const Queued next = queue_.front();
    queue_.pop_front();
    queued_bytes_ -= next.bytes;
    lock.Without([&] { next.job->Run(); });
  }
  ++free_slots_;
  return absl::OkStatus();
}

}  // namespace sparch::server
