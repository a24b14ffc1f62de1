// The rules of docs/versions.md as pure functions. They read neither the disk nor a clock.
#pragma once

#include <chrono>
#include <map>
#include <optional>

#include "server/models/served_model.h"
#include "sparch/v1/admin.pb.h"
#include "sparse_arch/files/folder_watch.h"

namespace sparch::server {

using Time = std::chrono::steady_clock::time_point;

struct VersionState {
  enum Command : uint8_t { kNone, kPin, kUnload };

  // The state of the files that are on disk now. A timed retry keeps its state while it runs.
  v1::VersionStatus::State state = v1::VersionStatus::WAITING;
  absl::Status error;       // Set in the states FAILED and NO_ROOM.
  ModelHandle loaded;       // Unless the state is READY, this was loaded from earlier files.
  Command command = kNone;  // The operator's last admin call for this version.
  std::string folder;       // Empty once the folder has been removed.
  Time changed_at;
  Time retry_at;
  int failures = 0;
  FolderWatch watch;
  FolderStamp stamp;  // The folder had this stamp when it was last checked.
  FolderStamp loaded_stamp;
  bool listed = false;  // Whether the status lists this version even if it is not loaded.
};

struct ModelState {
  bool IsDisabled(const VersionState& version) const {
    return version.command == VersionState::kUnload ||
           (disabled && version.command != VersionState::kPin);
  }
  bool IsEligible(const VersionState& version) const {
    return !version.folder.empty() && !IsDisabled(version);
  }
  // Returns the version that requests get if they name none, or 0 if none is loaded.
  int64_t DefaultVersion() const;
  // Returns true if no newer eligible version is loaded.
  bool WouldBeDefault(int64_t number) const;
  // Returns the versions to load, newest first, so that `keep` and the pinned ones are loaded.
  std::vector<int64_t> WantedVersions(size_t keep) const;

  std::map<int64_t, VersionState, std::greater<>> versions;
  bool watched = true;    // False for a folder given with --model.
  bool disabled = false;  // The operator has unloaded the whole model.
  bool serving = false;   // As last reported to the health service.
};

struct Snapshot {
  std::map<std::string, ModelState> models;
  size_t keep_versions = 2;
  // Whether requests still hold a version that has been unloaded.
  bool draining = false;
  // Whether a version that fits is being loaded. When that ends, there may be more room.
  bool loading = false;
};

// A pass visits the wanted versions of one model once each, from the newest to the oldest. Each
// model has at most one pass at a time, and the passes of different models overlap.
struct Pass {
  enum Step : uint8_t {
    kDone,
    kChecked,  // The version's files have just been checked for changes.
    // In these steps the version's head has loaded, and its memory has just been planned.
    kMayShare,   // Tables like some of its own are in memory.
    kTooLarge,   // It would not fit after every allowed eviction.
    kCrowded,    // As kTooLarge, but it may fit once other loads have ended.
    kNeedsRoom,  // It would fit after evictions, or once unloaded versions have drained.
    kVerified,   // As kNeedsRoom, and all of its files are known to be whole.
    kFits,       // Its memory is free.
  };

  std::string model;
  size_t keep = 1;      // The pass stops loading once this many versions are loaded.
  int64_t version = 0;  // The version being visited, or 0 before the first.
  Step step = kDone;
  // A version is read only after its files have not changed for this long.
  std::chrono::milliseconds settle_time{};
};

struct Action {
  enum Kind : uint8_t {
    kCheckFiles,
    kOpen,
    kVerifyShareable,
    kVerifyAll,
    kWait,
    kEvict,
    kRefuse,
    kLoad,
    kUnload
  };

  Kind kind;
  std::string model;
  int64_t version;
  std::string reason;  // For the log, with kEvict and kUnload.
};

// Returns what the pass must do next, or nothing if it is over.
std::optional<Action> NextAction(const Snapshot& snapshot, const Pass& pass, Time now);

// Returns the evictions that may make room for the version being visited, least needed first.
std::vector<Action> AllowedEvictions(const Snapshot& snapshot, const Pass& pass);

// Returns how long to wait before unchanged files are tried again, if nothing else brings a retry.
std::chrono::seconds RetryDelay(const absl::Status& error, int earlier_failures);

}  // namespace sparch::server
