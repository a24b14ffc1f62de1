// Timing for the benchmarks that are written in C++.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <stdexcept>
#include <vector>

#include "absl/status/status.h"

namespace sparch {

inline void Require(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

// The median microseconds of each contender's calls with 0 to `count` - 1, after a pass to warm up.
// They take short turns, so that a busy spell on a shared machine falls on all alike.
inline std::vector<double> TimeInTurn(const std::vector<std::function<void(size_t)>>& contenders,
                                      size_t count, int passes) {
  constexpr size_t kTurn = 50;
  std::vector<std::vector<double>> times(contenders.size());
  for (int pass = 0; pass <= passes; ++pass) {
    for (size_t first = 0; first < count; first += kTurn) {
      for (size_t c = 0; c < contenders.size(); ++c) {
        for (size_t i = first; i < std::min(first + kTurn, count); ++i) {
          const auto start = std::chrono::steady_clock::now();
          contenders[c](i);
          const std::chrono::duration<double, std::micro> time =
              std::chrono::steady_clock::now() - start;
          if (pass > 0) times[c].push_back(time.count());
        }
      }
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& each : times) {
    std::ranges::sort(each);
    medians.push_back(each[each.size() / 2]);
  }
  return medians;
}

}  // namespace sparch
