// Decides who may connect, and who may change the server's state.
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

// Checks the files now, and names any that is wrong. gRPC then rereads them every few seconds, so
// they can be renewed.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> MakeCredentials(const TlsOptions& tls);

// Guards the calls that change the server's state, on one listener.
struct AdminAccess {
  absl::Status Check(const grpc::ServerContext& context) const;

  // This is false if such calls must go to the admin listener instead.
  bool allowed = true;
  // If this is not empty, such calls need the header "authorization: Bearer <token>".
  std::string token;
};

}  // namespace sparch::server
