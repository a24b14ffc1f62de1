// The updates/ directory of a model folder is a log that every replica follows.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "sparse_arch/updates/update_file.h"

namespace sparch {

class MemoryLimit;
struct Overlay;

// Returns the highest sequence number in the log, or 0 if the log is empty.
absl::StatusOr<int64_t> LastUpdate(const std::string& folder);

// Durably appends `update` to the log, and returns its sequence number. Any number of processes may
// publish at once. It fails with FAILED_PRECONDITION if the log has a gap or a bad update. If
// `only_as` is not 0, it uses that number or fails with ALREADY_EXISTS, and checking the log is
// left to the caller. After UNAVAILABLE the update may be in the log. After any other error it is
// not.
absl::StatusOr<int64_t> PublishUpdate(const ModelFolder& folder, const std::string& base,
                                      const Update& update, int64_t only_as = 0);

// Reads the log in order, and never writes. Not thread-safe.
class UpdateLog {
 public:
  using Applier = absl::FunctionRef<absl::Status(const Update&, int64_t sequence)>;

  // `folder` must outlive the log. `base` is the folder's BaseFingerprint. Each update is
  // reserved against `memory_limit`, if there is one, while it is in memory.
  UpdateLog(const ModelFolder& folder, std::string base,
            std::shared_ptr<MemoryLimit> memory_limit = nullptr)
      : folder_(folder), base_(std::move(base)), memory_limit_(std::move(memory_limit)) {}

  // Calls `apply` with each new update, up to `last`. It stops at an update that cannot be applied,
  // and a later call tries that one again. The error says what is wrong with the update:
  //   NOT_FOUND            It is missing, but a later one exists.
  //   FAILED_PRECONDITION  It is for another base model.
  //   OUT_OF_RANGE         It is too large.
  //   INVALID_ARGUMENT     It does not match the model.
  //   DATA_LOSS            It is damaged or partly copied.
  //   ABORTED              The previous update was removed or replaced after it was applied.
  // Any other error is a problem of this process, such as RESOURCE_EXHAUSTED.
  absl::Status CatchUp(Applier apply, int64_t last = INT64_MAX);

  // Fails with FAILED_PRECONDITION if an update was damaged or removed after it was applied, so
  // that nothing is published behind it. Each call looks at the next 32 files, and reads only those
  // that have changed.
  absl::Status CheckApplied();

  const std::string& base() const { return base_; }
  const std::shared_ptr<MemoryLimit>& memory_limit() const { return memory_limit_; }
  int64_t sequence() const { return sequence_; }
  // Returns the stamp of the last update that was applied.
  const UpdateStamp& stamp() const { return stamp_; }

 private:
  using Clock = std::chrono::steady_clock;

  absl::Status CheckHistory();
  absl::Status ApplyNext(std::string signature, Applier apply);
  absl::Status CheckForGap();

  const ModelFolder& folder_;
  const std::string base_;
  const std::shared_ptr<MemoryLimit> memory_limit_;
  int64_t sequence_ = 0;
  UpdateStamp stamp_;
  std::string applied_signature_;
  std::vector<size_t> signatures_;  // The hash of each applied file's FileSignature.
  size_t next_check_ = 0;           // CheckApplied goes on from this position in signatures_.
  // A file that is refused is not read again until it changes, or until this time.
  std::string refused_signature_;
  Clock::time_point refused_until_;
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
