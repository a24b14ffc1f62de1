#pragma once

#include <memory>

#include "server/models/manager.h"
#include "server/rpc/access.h"

namespace grpc {
class Service;
}

namespace sparch::server {

struct Learning {
  Limits limits;
  OutputAllocator* scratch;  // for the copy of a step's request
};

// Implements sparch.v1.Admin. With no `manager` it neither loads nor unloads, and with no
// `learning` it takes no gradient steps.
std::unique_ptr<grpc::Service> MakeAdminService(const Registry& registry, Manager* manager,
                                                const std::optional<Learning>& learning,
                                                const AdminAccess& access);

}  // namespace sparch::server
