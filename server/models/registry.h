#pragma once

#include <atomic>
#include <map>
#include <string_view>

#include "server/models/served_model.h"
#include "sparch/v1/admin.pb.h"

namespace sparch::server {

// Holds the versions that are being served, and the state of those that are not. The Manager writes
// it, and requests read it. It is thread-safe.
class Registry {
 public:
  struct Entry {
    v1::VersionStatus::State state = v1::VersionStatus::WAITING;
    std::string reason;
    ModelHandle model;  // Set if the state is READY.
  };
  using Versions = std::map<int64_t, Entry, std::greater<>>;

  // Version 0 means the newest that is loaded. Returns UNAVAILABLE if the version may soon be
  // loaded. Otherwise a NOT_FOUND error says why it is not, or which versions are.
  absl::StatusOr<ModelHandle> Find(std::string_view name, int64_t version) const;
  // Returns the loaded versions, ordered by model name and then newest first.
  std::vector<ModelHandle> List() const;
  v1::ServerStatus GetStatus() const;

  // Returns true once every model that was there at the start has been tried.
  bool started() const { return started_; }
  static absl::Status StillStarting();
  // A server that is ready should get traffic. One that is not live should be restarted.
  bool ready() const { return ready_; }
  bool live() const { return live_; }
  // Returns false if the server is stopping or broken. Then none of its models should get traffic.
  bool healthy() const { return healthy_; }

  // Replaces all versions of a model at once. With no versions, the model is removed.
  void SetVersions(const std::string& name, Versions versions);
  void SetMemoryUsed(size_t bytes) { memory_used_ = bytes; }
  void SetMemoryBudget(size_t bytes) { memory_budget_ = bytes; }
  void SetStarted() { started_ = true; }
  void SetReady(bool ready) { ready_ = ready; }
  void SetLive(bool live) { live_ = live; }
  void SetHealthy(bool healthy) { healthy_ = healthy; }

 private:
  absl::Status ExplainMissing(std::string_view name, int64_t version) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  std::map<std::string, Versions, std::less<>> models_ ABSL_GUARDED_BY(mutex_);
  std::atomic<size_t> memory_used_ = 0;
  std::atomic<size_t> memory_budget_ = 0;
  std::atomic<bool> started_ = false;
  std::atomic<bool> ready_ = false;
  std::atomic<bool> live_ = true;
  std::atomic<bool> healthy_ = true;
};

}  // namespace sparch::server
