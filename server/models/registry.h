#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "server/models/served_model.h"
#include "sparch/v1/admin.pb.h"

namespace sparch::server {

// What is being served, and the state of the versions that are not. The Manager writes it, and
// requests read it. Thread-safe.
class Registry {
 public:
  struct Entry {
    v1::VersionStatus::State state = v1::VersionStatus::WAITING;
    std::string reason;
    ModelHandle model;  // if READY
  };

  // Version 0 is the newest that is loaded. UNAVAILABLE if it may soon be there; otherwise
  // NOT_FOUND says why not, or what there is instead.
  absl::StatusOr<ModelHandle> Find(std::string_view name, int64_t version) const;
  // The loaded versions, by name, newest first.
  std::vector<ModelHandle> List() const;
  v1::ServerStatus GetStatus() const;

  // All that was there at the start has been tried.
  bool started() const { return started_; }
  static absl::Status StillStarting();
  // Whether the server should get traffic, and whether it should be left running.
  bool ready() const { return ready_; }
  bool live() const { return live_; }

  void Set(const std::string& name, int64_t version, Entry entry);
  void Erase(const std::string& name, int64_t version);
  void SetMemory(size_t bytes, size_t budget);
  void SetStarted() { started_ = true; }
  void SetReady(bool ready) { ready_ = ready; }
  void SetLive(bool live) { live_ = live; }

 private:
  using Versions = std::map<int64_t, Entry, std::greater<>>;

  absl::Status Explain(std::string_view name, int64_t version) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  std::map<std::string, Versions, std::less<>> models_ ABSL_GUARDED_BY(mutex_);
  size_t memory_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t memory_budget_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<bool> started_ = false;
  std::atomic<bool> ready_ = false;
  std::atomic<bool> live_ = true;
};

}  // namespace sparch::server
