#include "server/models/follower.h"

#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"
#include "server/log.h"
#include "sparse_arch/files/config.h"
#include "sparse_arch/memory/out_of_memory.h"

namespace sparch::server {
namespace {

constexpr std::string_view kLocalError = "error";
// Applying a checked update is mostly a copy, so one that takes longer than this is held up.
constexpr std::chrono::milliseconds kLongestUsualApply(500);

// Returns the value of UpdateStatus.blocked for an error from UpdateLog::CatchUp.
std::string_view BlockedKind(const absl::Status& status) {
  if (absl::IsNotFound(status)) return "gap";
  if (absl::IsFailedPrecondition(status)) return "wrong_base";
  if (absl::IsOutOfRange(status)) return "too_large";
  if (absl::IsInvalidArgument(status)) return "invalid";
  if (absl::IsDataLoss(status)) return "damaged";
  return absl::IsAborted(status) ? "rewritten" : kLocalError;
}

}  // namespace

Follower::Follower(std::string label, LoadedModel& model)
    : label_(std::move(label)),
      folder_(std::move(model.folder)),
      base_(model.log->base()),
      memory_limit_(model.log->memory_limit()),
      engine_(*model.engine),
      log_(std::move(*model.log)) {
  std::error_code error;
  const auto written =
      std::filesystem::last_write_time(Cat(folder_->path, "/", kConfigFile), error);
  published_ = error ? Clock::now() : std::chrono::file_clock::to_sys(written);
}

absl::Status Follower::Poll(const std::stop_token& stop, Context::Clock::time_point until) {
  const MutexLock following(log_mutex_);
  const auto apply = [this](const Update& update, int64_t sequence) {
    return Apply(update, sequence);
  };
  absl::Status outcome;
  // Updates are applied one at a time, so that the status advances during a long replay.
  for (int64_t before = -1; log_.sequence() > before && outcome.ok();) {
    if (stop.stop_requested()) return absl::CancelledError("the server is stopping");
    if (before >= 0 && Context::Clock::now() > until)
      return absl::DeadlineExceededError("more updates may be waiting");
    before = log_.sequence();
    outcome = CatchOutOfMemory(
        [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return log_.CatchUp(apply, before + 1); });
    const MutexLock lock(status_mutex_);
    if (!outcome.ok() && (outcome.code() != blocked_.code() || log_.sequence() != sequence_))
      Log(Level::kWarning,
          Cat(label_, " stays at update ", log_.sequence(), ": ", outcome.message()));
    blocked_ = outcome;
    sequence_ = log_.sequence();
    if (sequence_ > 0)
      published_ = Clock::time_point(std::chrono::milliseconds(log_.stamp().published_ms));
  }
  return BlockedKind(outcome) == kLocalError ? outcome : absl::OkStatus();
}

absl::Status Follower::Apply(const Update& update, int64_t sequence) {
  const auto set_applying = [this](std::optional<Context::Clock::time_point> since) {
    const MutexLock lock(status_mutex_);
    applying_since_ = since;
  };
  set_applying(Context::Clock::now());
  const absl::Cleanup finish = [&] { set_applying(std::nullopt); };
  return engine_.Apply(update, sequence);
}

bool Follower::CanContinue() {
  const MutexLock following(log_mutex_);
  const auto never = [](const Update& /*update*/, int64_t /*sequence*/) {
    return absl::OkStatus();
  };
  return !absl::IsAborted(log_.CatchUp(never, /*last=*/log_.sequence()));
}

v1::UpdateStatus Follower::status() const {
  const MutexLock lock(status_mutex_);
  v1::UpdateStatus status;
  status.set_sequence(sequence_);
  status.set_age_seconds(
      std::max(std::chrono::duration<double>(Clock::now() - published_).count(), 0.0));
  if (applying_since_ && Context::Clock::now() - *applying_since_ > kLongestUsualApply) {
    status.set_blocked("requests");
    status.set_reason(
        Cat("update ", sequence_ + 1, " waits for running requests, or for an id map to grow"));
  } else if (!blocked_.ok()) {
    status.set_blocked(std::string(BlockedKind(blocked_)));
    status.set_reason(Escape(std::string(blocked_.message())));
  }
  return status;
}

absl::StatusOr<Learner::Step> Follower::Learn(const Request& request,
                                              std::span<const float> gradients,
                                              const Learner::Rates& rates, const Context& context) {
  const MutexLock lock(learner_mutex_);
  if (learner_ == nullptr) {
    auto opened = Learner::Open(*folder_, base_, context.limits.value_or(Limits()), memory_limit_);
    if (!opened.ok()) return opened.status();
    learner_ = *std::move(opened);
  }
  absl::StatusOr<Learner::Step> step = learner_->Learn(request, gradients, rates, context);
  // The step is durable whether or not this server can apply it now.
  if (step.ok()) Poll().IgnoreError();
  return step;
}

}  // namespace sparch::server
