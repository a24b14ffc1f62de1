#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "base/mutex.h"
#include "sparse_arch/model/model.h"

namespace sparch {

// Lets a caller that blocks for a request also run the request's remaining stages, so that they do
// not hold up the thread of a store or a GPU.
class BlockingCall {
 public:
  // Calls `start` with a context that resumes on this thread, unless something else is to resume
  // it, and waits for the callback.
  static absl::Status Run(const Model& model, Context context,
                          absl::FunctionRef<void(const Context&, Done)> start) {
    BlockingCall call;
    if (!context.resume && !model.options.defer)
      context.resume = [&call](std::function<void()> task) { call.Post(std::move(task)); };
    start(context, [&call](absl::Status status) { call.Complete(std::move(status)); });
    return call.RunUntilComplete();
  }

 private:
  void Post(std::function<void()> task) {
    const MutexLock lock(mutex_);
    task_ = std::move(task);
    changed_.notify_one();
  }

  void Complete(absl::Status status) {
    const MutexLock lock(mutex_);
    status_ = std::move(status);
    changed_.notify_one();
  }

  absl::Status RunUntilComplete() {
    MutexLock lock(mutex_);
    while (!status_) {
      if (task_) {
        lock.Without(std::exchange(task_, nullptr));
      } else {
        lock.Wait(changed_);
      }
    }
    return *status_;
  }

  Mutex mutex_;
  std::condition_variable changed_;
  std::function<void()> task_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparch
