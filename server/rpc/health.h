#pragma once

#include <map>
#include <set>
#include <string>

#include "base/mutex.h"
#include "base/object_pool.h"
#include "health/health.grpc.pb.h"
#include "server/models/registry.h"

namespace sparch::server {

// Serves gRPC's standard health service, and keeps the registry's readiness in step. Thread-safe.
//
// gRPC's own implementation starts threads that read the network too. Each request that they read
// has to change threads, which takes a tenth of a `ranking` call.
class Health final : public grpc::health::v1::Health::AsyncService {
 public:
  static constexpr const char* kLiveness = "liveness";

  // `aliases` are names that mean the same as "".
  Health(Registry& registry, std::set<std::string> aliases);
  ~Health() override;

  // Takes calls through `queue`, whose tags are Events.
  void Start(grpc::ServerCompletionQueue& queue);
  // Waits for all calls to end. The server must have been shut down.
  void Drain();

  // `name` is a model's, or "" for the server's readiness.
  void Set(const std::string& name, bool serving);
  // These two cannot be undone. A stopping server is still live, so that it is left to drain.
  void SetStopping();
  void SetBroken();

 private:
  class Call;
  using Response = grpc::health::v1::HealthCheckResponse;

  Response::ServingStatus StatusOf(const std::string& name) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Publish() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Registry& registry_;
  const std::set<std::string> aliases_;
  grpc::ServerCompletionQueue* queue_ = nullptr;
  Mutex mutex_;
  std::map<std::string, bool> serving_ ABSL_GUARDED_BY(mutex_) = {{"", false}};
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool broken_ ABSL_GUARDED_BY(mutex_) = false;
  std::set<Call*> watches_ ABSL_GUARDED_BY(mutex_);
  ObjectPool<Call> calls_;
};

}  // namespace sparch::server
