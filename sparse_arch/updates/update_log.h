// The updates/ directory of a model folder is a log that every replica follows.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "absl/functional/function_ref.h"
#include "sparse_arch/updates/update_file.h"

namespace sparch {

struct Overlay;

// Returns the highest sequence number in the log, or 0 if the log is empty.
absl::StatusOr<int64_t> LastUpdate(const std::string& folder);

// Durably appends `update` to the log, and returns its sequence number. If `only_as` is not 0, it
// uses that number or fails with ALREADY_EXISTS. Any number of processes may publish at once.
absl::StatusOr<int64_t> PublishUpdate(const ModelFolder& folder, const std::string& base,
                                      const Update& update, int64_t only_as = 0);

// Reads the log in order, and never writes. Not thread-safe.
class UpdateLog {
 public:
  using Applier = absl::FunctionRef<absl::Status(const Update&, int64_t sequence)>;

  // `folder` must outlive the log. `base` is the folder's BaseFingerprint.
  UpdateLog(const ModelFolder& folder, std::string base)
      : folder_(folder), base_(std::move(base)) {}

  // Calls `apply` with each new update, up to `last`. It stops at an update that cannot be applied,
  // and a later call tries that one again. The error says what is wrong with the update:
  //   NOT_FOUND            It is missing, but a later one exists.
  //   FAILED_PRECONDITION  It is for another base model.
  //   OUT_OF_RANGE         It is too large.
  //   INVALID_ARGUMENT     It does not match the model.
  //   DATA_LOSS            It is damaged or partly copied.
  //   ABORTED              The previous update was removed or replaced after it was applied.
  // Any other error is a problem of this process, not of the log.
  absl::Status CatchUp(Applier apply, int64_t last = INT64_MAX);

  const std::string& base() const { return base_; }
  int64_t sequence() const { return sequence_; }
  // Returns the stamp of the last update that was applied.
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

// Calls `apply` once with each update of `folder`, and returns the last sequence number.
absl::StatusOr<int64_t> ReplayUpdates(const ModelFolder& folder, UpdateLog::Applier apply,
                                      int64_t last = INT64_MAX);
absl::StatusOr<int64_t> ReplayUpdates(const ModelFolder& folder, Overlay& overlay,
                                      int64_t last = INT64_MAX);

}  // namespace sparch
