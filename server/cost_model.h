#pragma once

#include <bit>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>

#include "sparch/context.h"

namespace sparch::server {

// Learns how long one model's requests hold a thread. Not thread-safe.
class CostModel {
 public:
  using Clock = Context::Clock;

  struct Cost {
    Clock::duration usual{};
    // Most requests take between these two. Both are 0 until a few like it have run.
    Clock::duration low{};
    Clock::duration high{};
    bool measured = false;  // If not, `usual` is a guess from the size of the message.
  };

  // Requests are alike if they have about as many `bytes`, and the same `shape`.
  Cost Estimate(size_t bytes, uint64_t shape) const;

  // If a request was stopped early, `time` says only that its cost is at least that.
  void Record(size_t bytes, uint64_t shape, Clock::duration time, bool stopped_early,
              Clock::time_point now);

  // Returns true, at most once a second, if no such request has run for a second. The caller then
  // runs one whatever it has cost, in case that has changed.
  bool TakeProbe(size_t bytes, uint64_t shape, Clock::time_point now);

 private:
  struct Samples {
    int count = 0;
    Clock::duration mean{};
    Clock::duration deviation{};
    Clock::duration low{};
    Clock::time_point last_tried;
  };

  std::map<std::pair<int, uint64_t>, Samples> by_kind_;
  // These two are moving averages over all requests, for a kind that is new.
  double mean_bytes_ = 1;
  double mean_seconds_ = 0;
};

// Returns a number that grows by one when `size` grows by a half or a third.
constexpr int SizeClassOf(size_t size) {
  const auto bits = static_cast<int>(std::bit_width(size));
  return bits < 2 ? bits : 2 * bits + static_cast<int>((size >> (bits - 2)) & 1);
}

}  // namespace sparch::server
