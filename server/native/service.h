#pragma once

#include <memory>

#include "server/rpc/inference_service.h"
#include "sparch/limits.h"

namespace sparch::server {

inline constexpr const char* kNativeServiceName = "sparch.v1.Inference";

std::unique_ptr<InferenceService> MakeNativeService(const Backend& backend, const Limits& limits);

}  // namespace sparch::server
