#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <stop_token>
#include <string>

#include "base/mutex.h"
#include "sparch/engine.h"
#include "sparch/v1/admin.pb.h"
#include "sparse_arch/learn/learner.h"

namespace sparch::server {

// Keeps one loaded version up with the updates in its folder, and on the learner adds to them.
// Thread-safe.
class Follower {
 public:
  // `label` is for the log. `engine` was loaded from `folder`, and outlives the follower.
  static absl::StatusOr<std::unique_ptr<Follower>> Create(std::string label, ModelFolder folder,
                                                          Engine& engine);

  // Applies what is new. If the log is at fault that only shows in the status, because every
  // replica stops at the same place; an error means that this one is behind the others.
  // It starts no update after `until`, and then gives DEADLINE_EXCEEDED.
  absl::Status Poll(const std::stop_token& stop = {},
                    Context::Clock::time_point until = Context::Clock::time_point::max());

  v1::UpdateStatus status() const;

  // As Learner::Learn. This server has applied the step when it returns.
  absl::StatusOr<Learner::Step> Learn(const Request& request, std::span<const float> gradients,
                                      const Learner::Rates& rates, const Context& context);

 private:
  using Clock = std::chrono::system_clock;

  Follower(std::string label, ModelFolder folder, const std::string& base, Engine& engine);

  const std::string label_;
  const ModelFolder folder_;
  const std::string base_;
  Engine& engine_;

  Mutex log_mutex_;
  UpdateLog log_ ABSL_GUARDED_BY(log_mutex_);
  Mutex learner_mutex_;
  std::unique_ptr<Learner> learner_ ABSL_GUARDED_BY(learner_mutex_);  // from the first step on

  mutable Mutex status_mutex_;
  int64_t sequence_ ABSL_GUARDED_BY(status_mutex_) = 0;
  Clock::time_point published_ ABSL_GUARDED_BY(status_mutex_);
  absl::Status blocked_ ABSL_GUARDED_BY(status_mutex_);
};

}  // namespace sparch::server
