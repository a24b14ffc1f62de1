#pragma once

#include <memory>

#include "server/models/manager.h"
#include "server/rpc/access.h"

namespace grpc {
class Service;
}

namespace sparch::server {

// sparch.v1.Admin. With no `manager`, it only gives the status.
std::unique_ptr<grpc::Service> MakeAdminService(const Registry& registry, Manager* manager,
                                                const Gate& gate);

}  // namespace sparch::server
