#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "server/metrics.h"
#include "sparch/engine.h"
#include "sparse_arch/placement/planner.h"

namespace sparch::server {

class Follower;

// One loaded version of a model.
struct ServedModel {
  std::string name;
  int64_t version = 0;
  size_t own_bytes = 0;  // Host memory for id maps, caches, indexes and the head.
  std::unique_ptr<ModelMetrics> metrics;
  std::unique_ptr<Engine> engine;
  std::vector<TablePlacement> tables;  // Their shards match the engine's.
  std::shared_ptr<Follower> follower;  // Null unless the model has a mutable table.
};

// Keeps a version in memory while a request uses it.
using ModelHandle = std::shared_ptr<const ServedModel>;

// Returns how messages refer to a version.
std::string VersionLabel(const std::string& name, int64_t version);

// Owns every version that is in memory, so that no request's thread ever frees one. One thread
// calls its methods, but handles may be released on any thread.
class ModelOwner {
 public:
  // Waits until every handle has been released.
  ~ModelOwner();

  ModelHandle Adopt(ServedModel model);
  // Frees the versions whose last handle has been released, waiting up to `timeout` for one.
  void FreeReleased(std::chrono::milliseconds timeout = {});
  const std::vector<const ServedModel*>& models() const { return models_; }

 private:
  std::vector<const ServedModel*> models_;
  Mutex mutex_;
  std::condition_variable release_;
  std::vector<std::unique_ptr<const ServedModel>> released_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparch::server
