#include "server/admin/service.h"

#include "base/text.h"
#include "server/admin/learn.h"
#include "server/log.h"
#include "server/rpc/deadline.h"
#include "server/rpc/status.h"
#include "sparch/v1/admin.grpc.pb.h"

namespace sparch::server {
namespace {

class AdminService final : public v1::Admin::Service {
 public:
  AdminService(const Registry& registry, Manager* manager, const std::optional<Limits>& learning,
               AdminAccess access)
      : registry_(registry), manager_(manager), learning_(learning), access_(std::move(access)) {}

  grpc::Status GetStatus(grpc::ServerContext* /*context*/, const v1::GetStatusRequest* /*request*/,
                         v1::ServerStatus* status) override {
    *status = registry_.GetStatus();
    return grpc::Status::OK;
  }

  grpc::Status Load(grpc::ServerContext* context, const v1::VersionRequest* request,
                    v1::ServerStatus* status) override {
    return ToGrpc(Change("load", &Manager::Load, *context, *request, *status));
  }

  grpc::Status Unload(grpc::ServerContext* context, const v1::VersionRequest* request,
                      v1::ServerStatus* status) override {
    return ToGrpc(Change("unload", &Manager::Unload, *context, *request, *status));
  }

  grpc::Status Learn(grpc::ServerContext* context, const v1::LearnRequest* request,
                     v1::LearnResponse* response) override {
    absl::Status status =
        learning_
            ? access_.Check(*context)
            : absl::PermissionDeniedError("gradient steps are off; the server needs --learner");
    if (status.ok())
      status = server::Learn(registry_, *request,
                             {.deadline = DeadlineOf(*context), .limits = learning_}, *response);
    return ToGrpc(status);
  }

 private:
  absl::Status Change(std::string_view verb, decltype(&Manager::Load) command,
                      const grpc::ServerContext& context, const v1::VersionRequest& request,
                      v1::ServerStatus& status) {
    absl::Status allowed =
        manager_ == nullptr
            ? absl::PermissionDeniedError("changes are off; the server needs --enable-admin")
            : access_.Check(context);
    Log(allowed.ok() ? Level::kInfo : Level::kWarning,
        Cat(allowed.ok() ? "asked" : "refused", " to ", verb),
        {{"model", request.model()},
         {"version", Cat(request.version())},
         {"peer", context.peer()}});
    if (!allowed.ok()) return allowed;
    std::future<absl::Status> outcome = (manager_->*command)(request.model(), request.version());
    while (outcome.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
      if (context.IsCancelled())
        return absl::CancelledError("the change goes on without its caller");
    }
    status = registry_.GetStatus();
    return outcome.get();
  }

  const Registry& registry_;
  Manager* manager_;
  const std::optional<Limits> learning_;
  const AdminAccess access_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeAdminService(const Registry& registry, Manager* manager,
                                                const std::optional<Limits>& learning,
                                                const AdminAccess& access) {
  return std::make_unique<AdminService>(registry, manager, learning, access);
}

}  // namespace sparch::server
