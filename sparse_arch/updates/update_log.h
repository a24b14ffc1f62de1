// A model folder's updates/, which is the log that every replica follows.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "absl/functional/function_ref.h"
#include "sparse_arch/updates/update_file.h"

namespace sparch {

struct Overlay;

// The highest number there; 0 if there is none.
absl::StatusOr<int64_t> LastUpdate(const std::string& folder);

// Makes `update` durable under the next number, which it returns; or, if `only_as` is not 0, under
// that one, and ALREADY_EXISTS if it is taken. Any number of processes may publish at once.
absl::StatusOr<int64_t> PublishUpdate(const ModelFolder& folder, const std::string& base,
                                      const Update& update, int64_t only_as = 0);

// Reads the log in order, and never writes. Not thread-safe.
class UpdateLog {
 public:
  using Applier = absl::FunctionRef<absl::Status(const Update&, int64_t sequence)>;

  // `folder` must outlive it. `base` is its BaseFingerprint.
  UpdateLog(const ModelFolder& folder, std::string base)
      : folder_(folder), base_(std::move(base)) {}

  // Gives `apply` each new update, up to `last`. If one cannot be applied, it stops before that,
  // and a later call tries again:
  //   NOT_FOUND            it is missing, but a later one is there
  //   FAILED_PRECONDITION  it is for another base
  //   OUT_OF_RANGE         it is too large
  //   INVALID_ARGUMENT     it does not fit the model
  //   DATA_LOSS            it is damaged, or half copied
  //   ABORTED              the one before is no longer what was applied
  // Any other error is this process's own, not the log's.
  absl::Status CatchUp(Applier apply, int64_t last = INT64_MAX);

  const std::string& base() const { return base_; }
  int64_t sequence() const { return sequence_; }
  // Of the last that was applied.
  const UpdateStamp& stamp() const { return stamp_; }

 private:
  using Clock = std::chrono::steady_clock;

  absl::Status CheckHistory();
  absl::Status ApplyNext(const std::string& path, Applier apply);
  absl::Status CheckForGap();

  const ModelFolder& folder_;
  const std::string base_;
  int64_t sequence_ = 0;
  UpdateStamp stamp_;
  std::string applied_signature_;
  // A file that is refused is not read again until it changes.
  std::string refused_signature_;
  absl::Status refusal_;
  int64_t last_listed_ = 0;
  Clock::time_point next_listing_;
};

// For a tool that runs once: gives `apply` the updates of `folder`, and
// returns the number of the last.
absl::StatusOr<int64_t> ReplayUpdates(const ModelFolder& folder, UpdateLog::Applier apply,
                                      int64_t last = INT64_MAX);
absl::StatusOr<int64_t> ReplayUpdates(const ModelFolder& folder, Overlay& overlay,
                                      int64_t last = INT64_MAX);

}  // namespace sparch
