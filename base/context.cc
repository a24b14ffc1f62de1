#include "sparch/context.h"

#include "base/mutex.h"

namespace sparch {
namespace {

class Waiter {
 public:
  void Set(absl::Status status) {
    const MutexLock lock(mutex_);
    status_ = std::move(status);
    set_.notify_one();
  }

  absl::Status Wait() {
    MutexLock lock(mutex_);
    while (!status_) lock.Wait(set_);
    return *status_;
  }

 private:
  Mutex mutex_;
  std::condition_variable set_;
  std::optional<absl::Status> status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::Status Await(absl::FunctionRef<void(Done)> start) {
  Waiter waiter;
  start([&waiter](absl::Status status) { waiter.Set(std::move(status)); });
  return waiter.Wait();
}

}  // namespace sparch
