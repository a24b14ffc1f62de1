#pragma once

#include <grpcpp/alarm.h>

#include <functional>
#include <utility>

#include "base/object_pool.h"

namespace sparch::server {

// Every tag on the server's completion queue points at one of these. It gets gRPC's `ok`.
using Event = std::function<void(bool ok)>;

// Makes one of the threads that read a completion queue call a function. It must outlive those
// threads. Thread-safe.
class Waker {
 public:
  explicit Waker(std::function<void()> on_wake) : on_wake_(std::move(on_wake)) {}

  // It returns at once. `queue` must not have been shut down.
  void Wake(grpc::CompletionQueue& queue) {
    Wakeup* wakeup = wakeups_.Take(*this);
    wakeup->alarm.Set(&queue, gpr_time_0(GPR_CLOCK_MONOTONIC), &wakeup->event);
  }

 private:
  struct Wakeup {
    explicit Wakeup(Waker& waker)
        : event([this, &waker](bool /*ok*/) {
            waker.wakeups_.Return(this);
            waker.on_wake_();
          }) {}

    grpc::Alarm alarm;
    Event event;
  };

  const std::function<void()> on_wake_;
  ObjectPool<Wakeup> wakeups_;
};

}  // namespace sparch::server
