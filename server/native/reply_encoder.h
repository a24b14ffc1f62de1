#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <string>

#include "sparse_arch/result.h"

namespace sparch::server {

// A PredictResponse on the wire whose tensor bytes are not copies, but slices of the result's own
// buffer. They hold its lease until gRPC has sent them.
grpc::ByteBuffer EncodeReply(const std::string& model, int64_t version,
                             const std::string& fingerprint, const Result& result);

}  // namespace sparch::server
