#include "tools/bench/load_run.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <optional>
#include <random>
#include <thread>

#include "base/mutex.h"

namespace sparch::tools {
namespace {

constexpr double kGraceSeconds = 1;
constexpr size_t kSearchSteps = 6;

// Hands out the calls, and keeps their outcomes. Times are seconds from the start.
class Schedule {
 public:
  struct Call {
    uint64_t number;
    double due;
  };

  Schedule(const LoadShape& shape, const LoadClock& clock)
      : shape_(shape), clock_(clock), report_{shape} {}

  double Now() const { return clock_.Now() - start_; }
  void SleepUntil(double time) const { clock_.SleepUntil(start_ + time); }

  std::optional<Call> Next() {
    const MutexLock lock(mutex_);
    const double now = Now();
    while (true) {
      due_ = shape_.rate > 0 ? due_ + std::exponential_distribution(shape_.rate)(random_) : now;
      if (due_ >= shape_.seconds) return std::nullopt;
      if (now < shape_.seconds + kGraceSeconds) return Call{calls_++, due_};
      ++report_.errors["NOT_SENT"];
    }
  }

  void Record(const Call& call, const absl::Status& status) {
    const double milliseconds = (Now() - call.due) * 1000;
    const MutexLock lock(mutex_);
    if (status.ok()) return report_.milliseconds.push_back(milliseconds);
    ++report_.errors[absl::StatusCodeToString(status.code())];
    if (report_.first_error.empty()) report_.first_error = status.ToString();
  }

  uint64_t calls() {
    const MutexLock lock(mutex_);
    return calls_;
  }

  LoadReport Finish() {
    const MutexLock lock(mutex_);
    report_.seconds = Now();
    std::ranges::sort(report_.milliseconds);
    return std::move(report_);
  }

 private:
  const LoadShape shape_;
  const LoadClock& clock_;
  const double start_ = clock_.Now();
  Mutex mutex_;
  std::mt19937_64 random_ ABSL_GUARDED_BY(mutex_){1};
  double due_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t calls_ ABSL_GUARDED_BY(mutex_) = 0;
  LoadReport report_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

double LoadClock::Now() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void LoadClock::SleepUntil(double time) const {
  std::this_thread::sleep_for(std::chrono::duration<double>(time - Now()));
}

double LoadReport::Percentile(double percent) const {
  if (milliseconds.empty()) return 0;
  const auto rank =
      static_cast<size_t>(std::ceil(percent * static_cast<double>(milliseconds.size()) / 100));
  return milliseconds[std::clamp<size_t>(rank, 1, milliseconds.size()) - 1];
}

LoadReport RunLoad(const LoadShape& shape,
                   const std::function<absl::Status(size_t, uint64_t)>& send,
                   const std::function<void(double, uint64_t)>& progress, const LoadClock& clock) {
  Schedule schedule(shape, clock);
  std::vector<std::jthread> callers(static_cast<size_t>(shape.concurrency));
  for (size_t caller = 0; caller < callers.size(); ++caller) {
    callers[caller] = std::jthread([&, caller] {
      while (const std::optional<Schedule::Call> call = schedule.Next()) {
        schedule.SleepUntil(call->due);
        schedule.Record(*call, send(caller, call->number));
      }
    });
  }
  while (schedule.Now() < shape.seconds) {
    schedule.SleepUntil(std::min(schedule.Now() + 1, shape.seconds));
    progress(schedule.Now(), schedule.calls());
  }
  callers.clear();
  return schedule.Finish();
}

double SearchRate(double p99_milliseconds, const LoadRunner& run) {
  const auto passes = [&](double rate) {
    const LoadReport report = run(rate);
    return report.errors.empty() && !report.milliseconds.empty() &&
           report.Percentile(99) <= p99_milliseconds;
  };
  double low = 0;
  double high = run(0).PerSecond();
  for (size_t step = 0; step < kSearchSteps && high > 0; ++step) {
    const double rate = (low + high) / 2;
    bool passed = passes(rate);
    // One stall of the machine would otherwise halve the answer.
    if (!passed) passed = passes(rate);
    double& bound = passed ? low : high;
    bound = rate;
  }
  return low;
}

}  // namespace sparch::tools
