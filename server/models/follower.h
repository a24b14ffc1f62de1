#pragma once

#include <optional>

#include "base/mutex.h"
#include "sparch/v1/admin.pb.h"
#include "sparse_arch/learn/learner.h"
#include "sparse_arch/loader/load_model.h"

namespace sparch::server {

// Applies the updates in one loaded version's folder. On the learner it also publishes new ones.
// It is thread-safe.
class Follower {
 public:
  // Takes over the folder and the update log of `model`, whose engine must outlive the follower.
  Follower(std::string label, LoadedModel& model);

  // Applies the new updates. A fault in the log stops every replica at the same place, so it only
  // shows in the status. An error, such as too little memory, means that this replica is behind
  // the others, and the next call tries again. After `until` no further update is started, and the
  // result is DEADLINE_EXCEEDED.
  absl::Status Poll(const std::stop_token& stop = {},
                    Context::Clock::time_point until = Context::Clock::time_point::max());

  // Returns false if the log no longer has the updates that were applied.
  bool CanContinue();

  v1::UpdateStatus status() const;
  const std::shared_ptr<MemoryLimit>& memory_limit() const { return memory_limit_; }

  // Calls Learner::Learn, and applies the step on this server before it returns.
  absl::StatusOr<Learner::Step> Learn(const Request& request, std::span<const float> gradients,
                                      const Learner::Rates& rates, const Context& context);

 private:
  using Clock = std::chrono::system_clock;

  absl::Status Apply(const Update& update, int64_t sequence);

  const std::string label_;
  const std::unique_ptr<const ModelFolder> folder_;
  const std::string base_;
  const std::shared_ptr<MemoryLimit> memory_limit_;
  Engine& engine_;

  Mutex log_mutex_;
  UpdateLog log_ ABSL_GUARDED_BY(log_mutex_);
  Mutex learner_mutex_;
  std::unique_ptr<Learner> learner_ ABSL_GUARDED_BY(learner_mutex_);  // Opened by the first step.

  mutable Mutex status_mutex_;
  int64_t sequence_ ABSL_GUARDED_BY(status_mutex_) = 0;
  Clock::time_point published_ ABSL_GUARDED_BY(status_mutex_);
  absl::Status blocked_ ABSL_GUARDED_BY(status_mutex_);
  // Set while the engine has an update that has been read and checked.
  std::optional<Context::Clock::time_point> applying_since_ ABSL_GUARDED_BY(status_mutex_);
};

}  // namespace sparch::server
