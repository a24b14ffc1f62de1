#include "server/native/service.h"

#include <grpcpp/grpcpp.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <optional>

#include "base/object_pool.h"
#include "server/event.h"
#include "server/native/reply_encoder.h"
#include "server/native/request_decoder.h"
#include "sparch/v1/inference.grpc.pb.h"
#include "sparse_arch/plan/describe.h"

namespace sparch::server {
namespace {

using Clock = Context::Clock;

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

Clock::time_point DeadlineOf(const grpc::ServerContext& context) {
  const auto left = context.deadline() - std::chrono::system_clock::now();
  return left > std::chrono::hours(24) ? Clock::time_point::max() : Clock::now() + left;
}

// The memory that a request needs only while it runs.
struct Workspace {
  RequestDecoder decoder;
  Result result;
};

class PredictCall;

// Predict takes and returns raw bytes; the other methods are ordinary blocking ones.
class Service final : public NativeService,
                      public v1::Inference::WithRawMethod_Predict<v1::Inference::Service> {
 public:
  explicit Service(const Backend& backend) : backend_(backend) {}

  grpc::Service& service() override { return *this; }
  void Start(grpc::ServerCompletionQueue& queue, int listeners) override;
  void Drain() override { calls_.WaitForAll(); }

  grpc::Status GetModelMetadata(grpc::ServerContext* /*context*/,
                                const v1::GetModelMetadataRequest* request,
                                v1::ModelMetadata* metadata) override {
    const auto model = backend_.registry.Find(request->model(), request->version());
    if (!model.ok()) return ToGrpc(model.status());
    *metadata = Describe((*model)->engine->schema());
    metadata->set_model((*model)->name);
    metadata->set_version((*model)->version);
    return grpc::Status::OK;
  }

  grpc::Status ListModels(grpc::ServerContext* /*context*/,
                          const v1::ListModelsRequest* /*request*/,
                          v1::ListModelsResponse* response) override {
    for (const ModelHandle& model : backend_.registry.List()) {
      v1::ListModelsResponse::Model& listed = *response->add_models();
      listed.set_name(model->name);
      listed.add_versions(model->version);
    }
    return grpc::Status::OK;
  }

 private:
  friend class PredictCall;
  void Listen();

  const Backend backend_;
  grpc::ServerCompletionQueue* queue_ = nullptr;
  ObjectPool<Workspace> workspaces_;
  ObjectPool<PredictCall> calls_;
};

// One Predict RPC at a time: it waits for a call, runs it when the scheduler says, and replies.
class PredictCall final : public Scheduler::Job {
 public:
  explicit PredictCall(Service& service) : service_(service), backend_(service.backend_) {}

  void Listen() {
    grpc::ServerContext& context = rpc_.emplace().context;
    cancelled_ = false;
    events_left_ = 2;
    context.AsyncNotifyWhenDone(&ended_);
    service_.RequestPredict(&context, &rpc_->request, &rpc_->responder, service_.queue_,
                            service_.queue_, &arrived_);
  }

  void Run() override {
    workspace_ = service_.workspaces_.Take();
    if (auto status = Route(); !status.ok()) return Finish(status);
    model_->engine->Run(workspace_->decoder.request(), context_, backend_.outputs,
                        workspace_->result, [this](const absl::Status& status) { Finish(status); });
  }

 private:
  struct Rpc {
    Rpc() : responder(&context) {}
    grpc::ServerContext context;
    grpc::ByteBuffer request;
    grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> responder;
  };

  void OnArrived(bool ok) {
    // The server is shutting down, and no other event will come for a call that never started.
    if (!ok) return Recycle();
    service_.Listen();
    arrival_ = Clock::now();
    context_ = {DeadlineOf(rpc_->context), &cancelled_};
    const absl::Status status = backend_.scheduler.Submit(*this, rpc_->request.Length());
    if (!status.ok()) Finish(status);
  }

  absl::Status Route() {
    RequestDecoder& decoder = workspace_->decoder;
    absl::Status status;
    {
      grpc::ProtoBufferReader reader(&rpc_->request);
      status = decoder.Decode(reader, rpc_->request.Length(), backend_.limits);
    }
    rpc_->request.Clear();
    if (!status.ok()) return status;
    absl::StatusOr<ModelHandle> model = backend_.registry.Find(decoder.model(), decoder.version());
    if (!model.ok()) return model.status();
    model_ = *std::move(model);
    return absl::OkStatus();
  }

  void Finish(const absl::Status& status) {
    grpc::ByteBuffer reply;
    if (status.ok())
      reply = EncodeReply(model_->name, model_->version, model_->engine->schema().fingerprint,
                          workspace_->result);
    if (model_ != nullptr) {
      model_->metrics->Record(status.code(), Clock::now() - arrival_, workspace_->result.stats);
    } else {
      backend_.metrics.RecordUnrouted(status.code());
    }
    model_ = nullptr;
    if (workspace_ != nullptr) {
      workspace_->decoder.Clear();
      workspace_->result.lease = {};
      service_.workspaces_.Return(std::exchange(workspace_, nullptr));
    }
    if (status.ok()) {
      rpc_->responder.Finish(reply, grpc::Status::OK, &replied_);
    } else {
      rpc_->responder.FinishWithError(ToGrpc(status), &replied_);
    }
  }

  void OnEnded() {
    cancelled_ = rpc_->context.IsCancelled();
    CountEvent();
  }

  void CountEvent() {
    if (--events_left_ == 0) Recycle();
  }

  void Recycle() {
    rpc_.reset();
    service_.calls_.Return(this);
  }

  Service& service_;
  const Backend& backend_;
  Event arrived_ = [this](bool ok) { OnArrived(ok); };
  Event replied_ = [this](bool /*ok*/) { CountEvent(); };
  Event ended_ = [this](bool /*ok*/) { OnEnded(); };
  std::atomic<int> events_left_ = 0;  // of replied_ and ended_, which come in any order

  std::optional<Rpc> rpc_;
  Clock::time_point arrival_;
  std::atomic<bool> cancelled_ = false;
  Context context_;
  Workspace* workspace_ = nullptr;
  ModelHandle model_;
};

void Service::Start(grpc::ServerCompletionQueue& queue, int listeners) {
  queue_ = &queue;
  for (int i = 0; i < listeners; ++i) Listen();
}

void Service::Listen() { calls_.Take(*this)->Listen(); }

}  // namespace

std::unique_ptr<NativeService> NativeService::Create(const Backend& backend) {
  return std::make_unique<Service>(backend);
}

}  // namespace sparch::server
