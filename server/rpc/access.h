// Who may connect, and who may change things.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/options.h"

namespace grpc {
class ServerContext;
class ServerCredentials;
}  // namespace grpc

namespace sparch::server {

// Checks the files now, by name. gRPC then rereads them every few seconds, so they can be renewed.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> MakeCredentials(const TlsOptions& tls);

// Guards the calls that change the server's state, on one listener.
struct Gate {
  absl::Status Check(const grpc::ServerContext& context) const;

  // False if there is another listener for them.
  bool open = true;
  // If not empty, they need the header "authorization: Bearer <token>".
  std::string token;
};

}  // namespace sparch::server
