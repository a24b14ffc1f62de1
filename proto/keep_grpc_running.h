#pragma once

#include <grpc/grpc.h>

namespace sparch {

// Keeps gRPC initialised for the rest of the process. Otherwise its last user's destructor shuts
// it down, which in 1.51 waits ten seconds for a poller if any write ever filled a socket.
inline void KeepGrpcRunning() { [[maybe_unused]] static const bool kOnce = (grpc_init(), true); }

}  // namespace sparch
