#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <random>

namespace sparch::client {

// Decides when one call is retried. It never reads a clock. Not thread-safe.
class Backoff {
 public:
  using Time = std::chrono::system_clock::time_point;

  Backoff(int retries, std::chrono::microseconds first_delay, Time deadline)
      : retries_(retries), delay_(first_delay), deadline_(deadline) {}

  // Returns the time of the next retry, or nothing if no retry is left or it would be too late.
  std::optional<Time> Next(Time now) {
    thread_local std::minstd_rand jitter(std::random_device{}());
    const Time next = now + delay_ * std::uniform_int_distribution(75, 125)(jitter) / 100;
    if (retries_ <= 0 || next >= deadline_) return std::nullopt;
    --retries_;
    delay_ = std::min<std::chrono::microseconds>(2 * delay_, std::chrono::seconds(2));
    return next;
  }

 private:
  int retries_;
  std::chrono::microseconds delay_;
  Time deadline_;
};

}  // namespace sparch::client
