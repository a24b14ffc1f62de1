// Unix sockets that have a name but no file, and carry whole messages. Only processes in the same
// network namespace can reach one.
#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/descriptor.h"

namespace sparch {

struct SocketMessage {
  std::string bytes;
  Descriptor attached{-1};
};

// The socket does not block.
absl::StatusOr<Descriptor> ListenAbstract(std::string_view name);

// Returns NOT_FOUND if nothing listens there. Connecting, and each later use, waits up to
// `timeout`.
absl::StatusOr<Descriptor> ConnectAbstract(std::string_view name,
                                           std::chrono::milliseconds timeout);

absl::Status Send(const Descriptor& socket, std::string_view bytes,
                  const Descriptor* attached = nullptr);

// Returns the first KiB of the next message, or an error if the peer has left.
absl::StatusOr<SocketMessage> Receive(const Descriptor& socket);

}  // namespace sparch
