#include "server/rpc/send_watch.h"

#include <grpcpp/server_context.h>

namespace sparch::server {

SendWatch::SendWatch(std::function<Clock::duration()> patience, std::function<void()> on_cancel)
    : patience_(std::move(patience)),
      on_cancel_(std::move(on_cancel)),
      thread_([this] { Watch(); }) {}

SendWatch::~SendWatch() {
  const MutexLock lock(mutex_);
  stopping_ = true;
  stop_.notify_one();
}

void SendWatch::Add(grpc::ServerContext& context) {
  const MutexLock lock(mutex_);
  sending_[&context] = Clock::now();
}

void SendWatch::Remove(grpc::ServerContext& context) {
  const MutexLock lock(mutex_);
  sending_.erase(&context);
}

void SendWatch::Watch() {
  MutexLock lock(mutex_);
  while (!stopping_) {
    lock.WaitFor(stop_, std::chrono::milliseconds(250));
    const Clock::time_point too_old = Clock::now() - patience_();
    std::erase_if(sending_, [&](const auto& entry) {
      if (entry.second > too_old) return false;
      entry.first->TryCancel();
      on_cancel_();
      return true;
    });
  }
}

}  // namespace sparch::server
