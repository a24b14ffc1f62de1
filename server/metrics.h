// The server's Prometheus metrics. Label values come from models, never from requests.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "sparse_arch/result.h"

namespace prometheus {
class Exposer;
}

namespace sparch {
class Engine;
}

namespace sparch::server {

// The series of one model. Thread-safe.
class ModelMetrics {
 public:
  virtual ~ModelMetrics() = default;
  // `stats` is from a run of this model.
  virtual void Record(absl::StatusCode code, std::chrono::nanoseconds time, const Stats& stats) = 0;
};

// Thread-safe, and outlives its ModelMetrics.
class Metrics {
 public:
  Metrics();
  ~Metrics();

  // Serves /metrics on a numeric HOST:PORT, and returns the port.
  absl::StatusOr<int> Listen(const std::string& address);

  std::unique_ptr<ModelMetrics> AddModel(const std::string& name, int64_t version,
                                         const Engine& engine, const std::string& device);

  // For an RPC that failed before it reached a model.
  void RecordUnrouted(absl::StatusCode code);

 private:
  struct Families;
  class Series;

  std::unique_ptr<Families> families_;
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace sparch::server
