#include "client/client.h"

#include <grpcpp/grpcpp.h>

#include "base/status.h"
#include "client/tensors.h"
#include "proto/keep_grpc_running.h"
#include "sparch/v1/inference.grpc.pb.h"

namespace sparch::client {

namespace {

bool IsLoopback(std::string_view target) {
  return target.starts_with("127.") || target.starts_with("localhost:") ||
         target.starts_with("[::1]:");
}

}  // namespace

class Client::Connection {
 public:
  using Stub = v1::Inference::Stub;

  Connection(const std::string& target, const ClientOptions& options)
      : target_(target), options_(options) {
    KeepGrpcRunning();
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(-1);
    // gRPC would send even these through $http_proxy.
    if (IsLoopback(target)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
    channel_ = grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(), arguments);
    stub_ = v1::Inference::NewStub(channel_);
  }

  template <typename In, typename Out>
  absl::Status Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const In&, Out*),
                    const In& request, Out& reply) const {
    grpc::ClientContext context;
    const auto now = std::chrono::system_clock::now();
    context.set_deadline(now + options_.timeout);
    // If this gives up, the call itself says why.
    if (channel_->GetState(/*try_to_connect=*/true) != GRPC_CHANNEL_READY) {
      channel_->WaitForConnected(now + std::min(options_.connect_timeout, options_.timeout / 2));
    }
    const grpc::Status status = (*stub_.*method)(&context, request, &reply);
    const absl::Status result(static_cast<absl::StatusCode>(status.error_code()),
                              status.error_message());
    const bool unreachable = absl::IsUnavailable(result) || absl::IsDeadlineExceeded(result);
    return unreachable ? At(result, "server ", Escape(target_)) : result;
  }

 private:
  const std::string target_;
  const ClientOptions options_;
  std::shared_ptr<grpc::Channel> channel_;
  std::unique_ptr<Stub> stub_;
};

Client::Client(const std::string& target, const ClientOptions& options)
    : connection_(std::make_unique<Connection>(target, options)) {}

Client::~Client() = default;

absl::StatusOr<v1::PredictResponse> Client::Predict(const v1::PredictRequest& request) const {
  v1::PredictResponse reply;
  if (auto status = Predict(request, reply); !status.ok()) return status;
  return reply;
}

absl::Status Client::Predict(const v1::PredictRequest& request, v1::PredictResponse& reply) const {
  absl::Status status = connection_->Call(&Connection::Stub::Predict, request, reply);
  if (!status.ok()) return status;
  for (const v1::Tensor& tensor : reply.outputs()) status.Update(CheckTensor(tensor));
  return status;
}

absl::StatusOr<v1::ModelMetadata> Client::GetModelMetadata(const std::string& model,
                                                           int64_t version) const {
  v1::GetModelMetadataRequest request;
  request.set_model(model);
  request.set_version(version);
  v1::ModelMetadata reply;
  absl::Status status = connection_->Call(&Connection::Stub::GetModelMetadata, request, reply);
  if (!status.ok()) return status;
  return reply;
}

absl::StatusOr<v1::ListModelsResponse> Client::ListModels() const {
  v1::ListModelsResponse reply;
  absl::Status status =
      connection_->Call(&Connection::Stub::ListModels, v1::ListModelsRequest(), reply);
  if (!status.ok()) return status;
  return reply;
}

}  // namespace sparch::client
