#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "server/metrics.h"
#include "sparse_arch/engine.h"

namespace sparch::server {

struct ServedModel {
  std::string name;
  int64_t version = 0;
  std::unique_ptr<ModelMetrics> metrics;
  std::unique_ptr<Engine> engine;
};

// Keeps a model loaded while a request uses it.
using ModelHandle = std::shared_ptr<const ServedModel>;

// The models being served, by name. Thread-safe.
class Registry {
 public:
  // `device` names the executor in metrics.
  Registry(EngineOptions options, std::string device, Metrics& metrics)
      : options_(std::move(options)), device_(std::move(device)), metrics_(metrics) {}

  // Serves the model in `folder` under the folder's name, as version 1, once it has passed its
  // golden requests, which also warm it.
  absl::StatusOr<ModelHandle> Load(const std::string& folder);

  // Version 0 is the newest. NOT_FOUND says what there is instead.
  absl::StatusOr<ModelHandle> Find(std::string_view name, int64_t version) const;

  // By name.
  std::vector<ModelHandle> List() const;

 private:
  const EngineOptions options_;
  const std::string device_;
  Metrics& metrics_;
  mutable Mutex mutex_;
  std::map<std::string, ModelHandle, std::less<>> models_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparch::server
