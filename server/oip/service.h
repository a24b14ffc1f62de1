// inference.GRPCInferenceService. `shared` is null if shared memory is off.
#pragma once

#include <memory>

#include "server/oip/shared_memory.h"
#include "server/rpc/access.h"
#include "server/rpc/inference_service.h"

namespace sparch::server {

inline constexpr const char* kOipServiceName = "inference.GRPCInferenceService";

std::unique_ptr<InferenceService> MakeOipService(const Backend& backend, size_t max_request_bytes,
                                                 SharedMemory* shared, const Gate& gate);

// All but ModelInfer, for the admin listener.
std::unique_ptr<grpc::Service> MakeOipControlService(const Registry& registry, SharedMemory* shared,
                                                     const Gate& gate);

}  // namespace sparch::server
