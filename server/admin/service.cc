#include "server/admin/service.h"

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include "base/copy_items.h"
#include "base/status.h"
#include "server/log.h"
#include "server/models/follower.h"
#include "server/native/protocol.h"
#include "server/rpc/convert.h"
#include "sparch/v1/admin.grpc.pb.h"
#include "sparse_arch/memory/memory_limit.h"
#include "sparse_arch/memory/out_of_memory.h"

namespace sparch::server {
namespace {

// `context.limits` must be set.
absl::Status TakeGradientStep(const Registry& registry, const v1::LearnRequest& request,
                              const Context& context, OutputAllocator& scratch,
                              v1::LearnResponse& response) {
  using Stream = google::protobuf::io::ArrayInputStream;
  const std::string& bytes = request.request();
  const Protocol protocol = MakeNativeProtocol(*context.limits, &scratch);
  Stream header_stream(bytes.data(), static_cast<int>(bytes.size()));
  const absl::StatusOr<RequestHeader> header = protocol.parse_header({header_stream, bytes.size()});
  if (!header.ok()) return header.status();
  const absl::StatusOr<ModelHandle> found = registry.Find(header->model, header->version);
  if (!found.ok()) return found.status();
  const ServedModel& model = **found;
  if (model.follower == nullptr)
    return Invalid("model ", Quote(model.name), " has no mutable table");

  const std::unique_ptr<Codec> codec = protocol.new_codec();
  Stream body_stream(bytes.data(), static_cast<int>(bytes.size()));
  const absl::StatusOr<const Request*> decoded =
      codec->Decode({body_stream, bytes.size()}, model.engine->schema());
  if (!decoded.ok()) return decoded.status();
  if (request.gradients().size() % sizeof(float) != 0)
    return Invalid("the gradients are not whole fp32 values");
  Reservation copy(model.follower->memory_limit(), MemoryUse::kLearner);
  if (auto status = copy.Resize(request.gradients().size()); !status.ok()) return status;
  std::vector<float> gradients(request.gradients().size() / sizeof(float));
  CopyItems(request.gradients(), reinterpret_cast<char*>(gradients.data()));
  Learner::Rates rates{request.learning_rate()};
  if (request.has_epsilon()) rates.epsilon = request.epsilon();

  const absl::StatusOr<Learner::Step> step =
      model.follower->Learn(**decoded, gradients, rates, context);
  if (!step.ok()) return step.status();
  response.set_version(model.version);
  response.set_sequence(step->sequence);
  response.set_rows(static_cast<int64_t>(step->rows));
  return absl::OkStatus();
}

class AdminService final : public v1::Admin::Service {
 public:
  AdminService(const Registry& registry, Manager* manager, const std::optional<Learning>& learning,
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
    if (!status.ok()) return ToGrpc(status);
    // A synchronous call learns of its cancellation only by asking.
    std::atomic<bool> cancelled = false;
    const Context step{.deadline = DeadlineOf(*context),
                       .cancelled = &cancelled,
                       .limits = learning_->limits,
                       .yield = [&] { cancelled = context->IsCancelled(); }};
    return ToGrpc(CatchOutOfMemory([&] {
      return TakeGradientStep(registry_, *request, step, *learning_->scratch, *response);
    }));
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
  const std::optional<Learning> learning_;
  const AdminAccess access_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeAdminService(const Registry& registry, Manager* manager,
                                                const std::optional<Learning>& learning,
                                                const AdminAccess& access) {
  return std::make_unique<AdminService>(registry, manager, learning, access);
}

}  // namespace sparch::server
