#include "tools/bench/load_run.h"

#include <gtest/gtest.h>

#include <atomic>
#include <numeric>
#include <thread>

namespace sparch::cli {
namespace {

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
      RunLoad({.seconds = 0.1, .concurrency = 3, .rate = 10'000}, send, Silent);
  EXPECT_EQ(report.errors.at("UNAVAILABLE"), 1U);
  EXPECT_EQ(report.milliseconds.size(), calls - 1);
  EXPECT_NEAR(static_cast<double>(Accounted(report)), 1000, 130);  // four standard deviations
}

// The server stalls on the first call alone, but that holds up all that were due meanwhile.
TEST(RunLoad, OpenLoopCountsLatencyFromWhenACallWasDue) {
  const auto send = [](size_t /*caller*/, uint64_t number) {
    if (number == 0) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    return absl::OkStatus();
  };
  EXPECT_GE(RunLoad({.seconds = 0.1, .rate = 1000}, send, Silent).Percentile(50), 100);
}

TEST(RunLoad, CallsThatNeverWentOutAreErrors) {
  const auto send = [](size_t /*caller*/, uint64_t /*number*/) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1200));
    return absl::OkStatus();
  };
  const LoadReport report = RunLoad({.seconds = 0.1, .rate = 1000}, send, Silent);
  EXPECT_EQ(report.errors.at("NOT_SENT"), Accounted(report) - 1);
}

}  // namespace
}  // namespace sparch::cli
