#pragma once

#include <set>

#include "server/models/loader.h"
#include "server/models/manager.h"
#include "server/models/version_policy.h"

namespace sparch::server {

// Keeps the snapshot of every version's state, carries out the actions that the version policy
// chooses, and publishes the results in the registry. It is not thread-safe.
class Reconciler {
 public:
  // A stop request cancels the load that is running, and no further action is taken.
  Reconciler(const Manager::Options& options, Registry& registry, Metrics& metrics,
             OutputAllocator& outputs, std::stop_token stop = {});
  ~Reconciler();

  // Lists the repository and acts until the policy has nothing left to do. With `immediately`, new
  // files get no time to settle. Returns true if the next call should come soon.
  bool Reconcile(bool immediately);

  // Reconciles for the first time. Returns an error if one of Options::folders does not load.
  absl::Status Start();
  // These carry out the admin calls of the same names.
  absl::Status Load(const std::string& name, int64_t number);
  absl::Status Unload(const std::string& name, int64_t number);

 private:
  struct RunningPass : Pass {
    std::optional<Loader> loader;
    absl::Status room;  // The result of the loader's last CheckRoom.
    bool unloaded_any = false;
  };

  void ReadRepository();
  void Execute(const Action& action, RunningPass& pass);
  absl::Status Prepare(RunningPass& pass);
  void FinishLoad(RunningPass& pass, absl::StatusOr<ServedModel> result);
  void RecordFailure(const Pass& pass, absl::Status error);
  // Returns true if the version's files have changed since the last check.
  bool CheckFiles(const Pass& pass);
  void UnloadVersion(const Action& action);
  void RetryVersionsWithoutRoom();
  absl::Status CheckExists(const std::string& name, int64_t number) const;
  absl::Status RunCommand(const std::string& name, int64_t number, VersionState::Command command);
  void Publish(const std::string& name);
  void PublishTotals();
  std::vector<const ServedModel*> LoadedVersions() const;
  VersionState& Version(const std::string& name, int64_t number) {
    return snapshot_.models.at(name).versions.at(number);
  }

  const Manager::Options& options_;
  Registry& registry_;
  Metrics& metrics_;
  OutputAllocator& outputs_;
  const std::stop_token stop_;
  ModelOwner owner_;  // It must outlive the snapshot's handles.
  Snapshot snapshot_;
  std::set<std::string> problems_;  // The repository's problems, which have all been logged.
  bool started_ = false;
  bool ready_ = false;
};

}  // namespace sparch::server
