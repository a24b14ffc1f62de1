// Runs a load generator for a fixed time.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace sparch::tools {

struct LoadShape {
  double seconds = 10;
  int concurrency = 1;  // At most this many calls are in flight.
  // Calls arrive as a Poisson process with this many a second. Zero runs a closed loop, in which
  // each caller sends again as soon as it has its reply.
  double rate = 0;
};

struct LoadReport {
  // Returns a latency percentile of the successful calls, or 0 if there were none.
  double Percentile(double percent) const;
  double PerSecond() const { return static_cast<double>(milliseconds.size()) / seconds; }

  LoadShape shape;
  double seconds = 0;
  // The latencies are sorted. In an open loop they count from when a call was due to be sent.
  std::vector<double> milliseconds;
  // Errors are counted by status code. Calls still unsent a second after the end are NOT_SENT.
  std::map<std::string, uint64_t> errors;
  std::string first_error;
};

// Tells the time in seconds. Tests replace it. Thread-safe.
class LoadClock {
 public:
  virtual ~LoadClock() = default;
  virtual double Now() const;
  virtual void SleepUntil(double time) const;
};

// Calls `send(caller, number)` from `shape.concurrency` threads. About once a second it calls
// `progress(seconds, calls)` from this thread.
LoadReport RunLoad(const LoadShape& shape,
                   const std::function<absl::Status(size_t, uint64_t)>& send,
                   const std::function<void(double, uint64_t)>& progress,
                   const LoadClock& clock = LoadClock());

using LoadRunner = std::function<LoadReport(double rate)>;

// Returns the highest rate at which `run` has no errors and meets the p99, or 0. It bisects between
// 0 and the closed-loop rate. A rate that fails is tried twice.
double SearchRate(double p99_milliseconds, const LoadRunner& run);

}  // namespace sparch::tools
