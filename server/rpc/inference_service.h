#pragma once

#include <memory>

#include "server/models/registry.h"
#include "server/request_memory.h"
#include "server/rpc/send_watchdog.h"
#include "server/shared_regions.h"
#include "server/wire/protocol.h"

namespace grpc {
class ByteBuffer;
template <typename Message>
class ServerAsyncResponseWriter;
class ServerCompletionQueue;
class Service;
}  // namespace grpc

namespace sparch::server {

// Holds the parts of the server that the inference services share.
struct Backend {
  Registry& registry;
  Scheduler& scheduler;
  Metrics& metrics;
  const RequestMemory& memory;
  SendWatchdog& send_watchdog;
  // This is the error for a client that wants shared memory, if that is off.
  absl::StatusOr<const SharedRegions*> regions;
};

// A gRPC service with one method that runs a model. That method takes and returns raw bytes, and is
// the same for every protocol: route, schedule, decode, run, reply. It must outlive the gRPC
// server.
class InferenceService {
 public:
  virtual ~InferenceService();

  virtual grpc::Service& service() = 0;

  // Starts taking calls, whose Events come on `queue`, with `listeners` ready at a time.
  void Start(grpc::ServerCompletionQueue& queue, int listeners);

  // Waits until no call will use the queue again. Call it after the gRPC server's Shutdown, while
  // the queue is still being read.
  void Drain();

 protected:
  using Responder = grpc::ServerAsyncResponseWriter<grpc::ByteBuffer>;

  InferenceService(const Backend& backend, Protocol protocol);

  // Asks gRPC, through the generated code, for the method's next call.
  virtual void RequestCall(grpc::ServerContext& context, grpc::ByteBuffer& request,
                           Responder& responder, grpc::ServerCompletionQueue& queue, void* tag) = 0;

 private:
  class Call;
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace sparch::server
