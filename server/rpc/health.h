#pragma once

#include <map>
#include <string>

#include "base/mutex.h"
#include "server/models/registry.h"

namespace grpc {
class HealthCheckServiceInterface;
}

namespace sparch::server {

// Keeps gRPC's health service, and the registry's readiness, in step with the server's state.
// Thread-safe.
class Health {
 public:
  static constexpr const char* kLiveness = "liveness";

  explicit Health(Registry& registry) : registry_(registry) {}

  // `service` lasts until Detach. `aliases` are names that mean the same as "".
  void Attach(grpc::HealthCheckServiceInterface& service, std::vector<std::string> aliases);
  void Detach();

  // `name` is a model's, or "" for the server's readiness.
  void Set(const std::string& name, bool serving);
  // These two cannot be undone. A stopping server is still live, so that it is left to drain.
  void SetStopping();
  void SetBroken();

 private:
  void PublishAll() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Publish(const std::string& name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Registry& registry_;
  Mutex mutex_;
  grpc::HealthCheckServiceInterface* service_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::vector<std::string> aliases_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, bool> serving_ ABSL_GUARDED_BY(mutex_) = {{"", false}};
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool broken_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace sparch::server
