#pragma once

#include <chrono>
#include <map>

#include <set>
#include <string>

#include "server/models/manager.h"
#include "server/models/repository.h"

namespace sparch::server {

// The Manager's rules, apart from its thread. Not thread-safe.
class VersionKeeper {
 public:
  VersionKeeper(const Manager::Options& options, Registry& registry, Metrics& metrics,
                OutputAllocator& outputs);
  ~VersionKeeper();

  // Looks at the disk, and loads and unloads until all is as it should be. With `at_once`, files
  // are not given time to settle. Returns true if some are still settling.
  bool Reconcile(bool at_once, const std::stop_token& stop);

  // These take effect in the next Reconcile.
  absl::Status Request(const std::string& name, int64_t version);
  absl::Status Withhold(const std::string& name, int64_t version);

  // Whether a version, or with 0 the newest on disk, is being served as its files now are.
  absl::Status Outcome(const std::string& name, int64_t version) const;
  // An error if the model is not served because the versions that are left have failed.
  absl::Status FallbackOutcome(const std::string& name) const;
  // The first error among the options' `folders`.
  absl::Status FoldersOutcome() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Version {
    std::string folder;  // empty once it is gone from the disk
    std::string signature;
    Clock::time_point signature_since;
    ModelHandle model;
    std::string loaded_signature;
    // Of the last attempt on these files.
    absl::Status failure;
    Clock::time_point retry_at;
    int failures = 0;
    bool wanted = false;  // by the last walk
    // By the operator.
    bool requested = false;
    bool withheld = false;
  };

  struct Model {
    bool IsWithheld(const Version& version) const {
      return version.withheld || (withheld && !version.requested);
    }
    // Whether it would stay loaded, if it is among the newest.
    bool IsEligible(const Version& version) const {
      return !version.folder.empty() && !IsWithheld(version);
    }
    // The version that requests get by default, or null.
    const Version* Default() const;

    std::map<int64_t, Version, std::greater<>> versions;
    bool watched = true;
    bool withheld = false;
    bool serving = false;
  };

  absl::Status CheckKnown(const std::string& name, int64_t version) const;
  void ReadRepository();
  // Walks down the versions until `count` are loaded.
  void LoadNewest(const std::string& name, size_t count);
  bool IsDue(const Model& model, Version& version);
  // `newest` if it would become the default.
  void Load(const std::string& name, int64_t number, bool newest);
  void RecordFailure(const std::string& name, int64_t number, bool newest, absl::Status failure);
  void ListEvictable(const std::string& name, Loader::Order& order) const;
  void UnloadSurplus(const std::string& name);
  // Once a loaded version has gone, or may go.
  void RetryThoseWithoutRoom();
  void Unload(const std::string& name, int64_t number, std::string_view why);
  void Publish(const std::string& name);
  void PublishTotals();

  const Manager::Options& options_;
  Registry& registry_;
  Metrics& metrics_;
  Loader loader_;
  std::map<std::string, Model> models_;
  std::set<std::string> problems_;  // already logged
  bool started_ = false;
  bool ready_ = false;

  // Of the Reconcile that is running.
  std::stop_token stop_;
  bool at_once_ = false;
  bool settling_ = false;
};

}  // namespace sparch::server
