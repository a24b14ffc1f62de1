#include "server/rpc/send_watchdog.h"

#include <grpcpp/server_context.h>

namespace sparch::server {

SendWatchdog::SendWatchdog(std::function<Clock::duration()> timeout,
                           std::function<void()> on_cancel)
    : timeout_(std::move(timeout)),
      on_cancel_(std::move(on_cancel)),
      thread_([this] { Watch(); }) {}

SendWatchdog::~SendWatchdog() {
  const MutexLock lock(mutex_);
  stopping_ = true;
  stop_.notify_one();
}

void SendWatchdog::Add(grpc::ServerContext& context) {
  const MutexLock lock(mutex_);
  sending_[&context] = Clock::now();
}

void SendWatchdog::Remove(grpc::ServerContext& context) {
  const MutexLock lock(mutex_);
  sending_.erase(&context);
}

void SendWatchdog::Watch() {
  MutexLock lock(mutex_);
  while (!stopping_) {
    lock.WaitFor(stop_, std::chrono::milliseconds(250));
    const Clock::time_point too_old = Clock::now() - timeout_();
    std::erase_if(sending_, [&](const auto& entry) {
      if (entry.second > too_old) return false;
      entry.first->TryCancel();
      on_cancel_();
      return true;
    });
  }
}

}  // namespace sparch::server
