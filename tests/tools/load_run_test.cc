#include "tools/bench/load_run.h"

#include <gtest/gtest.h>

#include <atomic>
#include <numeric>
#include <thread>

namespace sparch::tools {
namespace {

// Only the callers move this clock. The thread that reports progress waits for nothing: it sees the
// time jump to wherever it sleeps until.
class FakeClock final : public LoadClock {
 public:
  double Now() const override {
    return std::this_thread::get_id() == owner_ ? owner_time_ : time_.load();
  }

  void SleepUntil(double time) const override {
    if (std::this_thread::get_id() == owner_) {
      owner_time_ = time;
      return;
    }
    for (double now = time_; now < time && !time_.compare_exchange_weak(now, time);) {
    }
  }

 private:
  const std::thread::id owner_ = std::this_thread::get_id();
  mutable double owner_time_ = 0;
  mutable std::atomic<double> time_ = 0;
};

void Silent(double /*seconds*/, uint64_t /*calls*/) {}

uint64_t Accounted(const LoadReport& report) {
  uint64_t total = report.milliseconds.size();
  for (const auto& [code, count] : report.errors) total += count;
  return total;
}

TEST(LoadReport, PercentilesAreNearestRank) {
  LoadReport report{.milliseconds = std::vector<double>(200)};
  std::iota(report.milliseconds.begin(), report.milliseconds.end(), 1);
  EXPECT_EQ(report.Percentile(50), 100);
  EXPECT_EQ(report.Percentile(99), 198);
  EXPECT_EQ(report.Percentile(100), 200);
}

TEST(RunLoad, CountsEveryCallByItsCode) {
  std::atomic<uint64_t> calls = 0;
  const auto send = [&](size_t /*caller*/, uint64_t number) {
    ++calls;
    return number == 0 ? absl::UnavailableError("down") : absl::OkStatus();
  };
  const LoadReport report =
      RunLoad({.seconds = 0.1, .concurrency = 3, .rate = 10'000}, send, Silent, FakeClock());
  EXPECT_EQ(report.errors.at("UNAVAILABLE"), 1U);
  EXPECT_EQ(report.milliseconds.size(), calls - 1);
  EXPECT_NEAR(static_cast<double>(Accounted(report)), 1000, 130);  // four standard deviations
}

// The server stalls on the first call alone, but that holds up all that were due meanwhile.
TEST(RunLoad, OpenLoopCountsLatencyFromWhenACallWasDue) {
  const FakeClock clock;
  const auto send = [&](size_t /*caller*/, uint64_t number) {
    if (number == 0) clock.SleepUntil(clock.Now() + 0.2);
    return absl::OkStatus();
  };
  EXPECT_GE(RunLoad({.seconds = 0.1, .rate = 1000}, send, Silent, clock).Percentile(50), 100);
}

TEST(RunLoad, CallsThatNeverWentOutAreErrors) {
  const FakeClock clock;
  const auto send = [&](size_t /*caller*/, uint64_t /*number*/) {
    clock.SleepUntil(clock.Now() + 1.2);
    return absl::OkStatus();
  };
  const LoadReport report = RunLoad({.seconds = 0.1, .rate = 1000}, send, Silent, clock);
  EXPECT_EQ(report.errors.at("NOT_SENT"), Accounted(report) - 1);
}

}  // namespace
}  // namespace sparch::tools
