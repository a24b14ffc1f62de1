#pragma once

#include <grpcpp/server_builder.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/listen_address.h"
#include "server/options.h"

namespace sparch::server {

struct Listener {
  std::unique_ptr<grpc::Server> server;
  std::string address;  // with the port that it got
};

// Starts a gRPC server for the services in `builder`, with the options' limits on its connections.
absl::StatusOr<Listener> Listen(grpc::ServerBuilder& builder, const ListenAddress& address,
                                const std::shared_ptr<grpc::ServerCredentials>& credentials,
                                const ServerOptions& options);

// Sends gRPC's and Protobuf's own messages to the server's log. Only main() calls this.
void CaptureLibraryLogs();

}  // namespace sparch::server
