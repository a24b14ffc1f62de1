// One timed run of a load generator.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace sparch::cli {

struct LoadShape {
  double seconds = 10;
  // The most calls in flight.
  int concurrency = 1;
  // Poisson arrivals a second. 0 is a closed loop: each caller sends again when it has its reply.
  double rate = 0;
};

struct LoadReport {
  // Of the successful calls, in milliseconds; 0 if there were none.
  double Percentile(double percent) const;
  double PerSecond() const { return static_cast<double>(milliseconds.size()) / seconds; }

  LoadShape shape;
  double seconds = 0;
  // Ascending. In an open loop they count from when a call was due, not from when it could be sent.
  std::vector<double> milliseconds;
  // By status code. NOT_SENT is for calls that were due, but still waiting a second after the end.
  std::map<std::string, uint64_t> errors;
  std::string first_error;
};

// Calls `send(caller, number)` from `shape.concurrency` threads, and about once a second
// `progress(seconds, calls)` from this one.
LoadReport RunLoad(const LoadShape& shape,
                   const std::function<absl::Status(size_t, uint64_t)>& send,
                   const std::function<void(double, uint64_t)>& progress);

using LoadRunner = std::function<LoadReport(double rate)>;

// For each runner, the highest rate that it keeps with no error and that p99, or 0. They take turns
// at halving the interval from 0 to what their closed loop, rate 0, gives. A rate that fails gets a
// second try.
std::vector<double> SearchRates(double p99_milliseconds, const std::vector<LoadRunner>& runners);

}  // namespace sparch::cli
