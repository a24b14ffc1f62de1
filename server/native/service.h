#pragma once

#include <memory>

#include "server/backend.h"

namespace grpc {
class ServerCompletionQueue;
class Service;
}  // namespace grpc

namespace sparch::server {

// sparch.v1.Inference. It must outlive the gRPC server that it is registered with.
class NativeService {
 public:
  static constexpr const char* kName = "sparch.v1.Inference";

  static std::unique_ptr<NativeService> Create(const Backend& backend);
  virtual ~NativeService() = default;

  virtual grpc::Service& service() = 0;

  // Starts taking Predict calls, whose Events come on `queue`, with `listeners` ready at a time.
  virtual void Start(grpc::ServerCompletionQueue& queue, int listeners) = 0;

  // Waits until no call will use the queue again. Call it after the gRPC server's Shutdown, while
  // the queue is still being read.
  virtual void Drain() = 0;
};

}  // namespace sparch::server
