#pragma once

#include <functional>

#include "sparch/context.h"

namespace sparch {

// Stops work that cannot check its own deadline. While this object exists, another thread calls
// `stop` every few milliseconds once the request's deadline has passed or it is cancelled.
class Watchdog {
 public:
  // `context` must outlive it. `stop` must be quick.
  Watchdog(const Context& context, std::function<void()> stop);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

 private:
  class Thread;

  bool can_expire() const {
    return context_.deadline != Context::Clock::time_point::max() || context_.cancelled != nullptr;
  }

  const Context& context_;
  const std::function<void()> stop_;
};

}  // namespace sparch
