#include "sparch/client.h"

#include <grpcpp/grpcpp.h>

#include <atomic>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/status.h"
#include "client/backoff.h"
#include "proto/keep_grpc_running.h"
#include "sparch/errors.h"
#include "sparch/tensors.h"
#include "sparch/v1/admin.grpc.pb.h"
#include "sparch/v1/inference.grpc.pb.h"

namespace sparch::client {
namespace {

using Clock = std::chrono::system_clock;
using Stub = v1::Inference::Stub;
using AdminStub = v1::Admin::Stub;

template <typename Service, typename In, typename Out>
using Method = grpc::Status (Service::*)(grpc::ClientContext*, const In&, Out*);

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> MakeCredentials(
    const std::optional<Tls>& tls) {
  if (!tls) return grpc::InsecureChannelCredentials();
  if (tls->certificate.empty() != tls->key.empty())
    return Invalid("TLS: a client's certificate and its key must be given together");
  grpc::SslCredentialsOptions pem;
  for (const auto& [path, text] : {std::pair(&tls->ca, &pem.pem_root_certs),
                                   {&tls->certificate, &pem.pem_cert_chain},
                                   {&tls->key, &pem.pem_private_key}}) {
    if (path->empty()) continue;
    const absl::StatusOr<std::string> read = ReadText(*path, size_t{16} << 20);
    if (!read.ok()) return At(read.status(), "TLS");
    if (read->find("-----BEGIN ") == std::string::npos)
      return Invalid("TLS: ", Quote(*path), " is not a PEM file");
    *text = *read;
  }
  return grpc::SslCredentials(pem);
}

v1::VersionRequest MakeVersionRequest(const std::string& model, int64_t version) {
  v1::VersionRequest request;
  request.set_model(model);
  request.set_version(version);
  return request;
}

bool IsLoopback(std::string_view target) {
  return target.starts_with("127.") || target.starts_with("localhost:") ||
         target.starts_with("[::1]:");
}

// Returns the details that the server sent. gRPC's own errors and those of older servers have none,
// so their code decides whether they are retryable.
ErrorDetails ReadErrorDetails(const grpc::Status& status) {
  v1::RpcStatus trailer;
  if (!trailer.ParseFromString(status.error_details())) trailer.Clear();
  for (const v1::RpcStatus::Detail& detail : trailer.details()) {
    v1::ErrorDetails wire;
    if (!detail.type_url().ends_with("/" + wire.GetTypeName())) continue;
    if (!wire.ParseFromString(detail.value())) continue;
    return {wire.feature(), wire.has_bag() ? std::optional(wire.bag()) : std::nullopt,
            wire.retryable()};
  }
  // A server that stops cancels the calls that it has not started. gRPC refuses a message that is
  // too large with the code of an overload, and only its text tells the two apart.
  const grpc::StatusCode code = status.error_code();
  return {.retryable = code == grpc::UNAVAILABLE || code == grpc::CANCELLED ||
                       (code == grpc::RESOURCE_EXHAUSTED &&
                        !absl::StrContains(status.error_message(), "larger than max"))};
}

class Server {
 public:
  Server(std::string target, const ClientOptions& options,
         const std::shared_ptr<grpc::ChannelCredentials>& credentials)
      : target_(std::move(target)), token_(options.admin_token) {
    grpc::ChannelArguments arguments;
    if (options.tls && !options.tls->server_name.empty())
      arguments.SetSslTargetNameOverride(options.tls->server_name);
    arguments.SetMaxReceiveMessageSize(-1);
    // By default, gRPC sends even loopback calls through $http_proxy.
    if (IsLoopback(target_)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    // With a shared pool, a new client would inherit the reconnect backoff of an older one.
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
    arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
    // Despite its name, this is the timeout for making a connection.
    arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 2000);
    arguments.SetLoadBalancingPolicyName("round_robin");
    channel_ = grpc::CreateCustomChannel(target_, credentials, arguments);
    stubs_ = {v1::Inference::NewStub(channel_), v1::Admin::NewStub(channel_)};
  }

  template <typename Service, typename In, typename Out>
  absl::Status Call(Method<Service, In, Out> method, const In& request, Out& reply,
                    Clock::time_point deadline) const {
    grpc::ClientContext context;
    context.set_deadline(deadline);
    if ((std::is_same_v<In, v1::VersionRequest> || std::is_same_v<In, v1::LearnRequest>) &&
        !token_.empty())
      context.AddMetadata("authorization", "Bearer " + token_);
    const grpc::Status status =
        (*std::get<std::unique_ptr<Service>>(stubs_).*method)(&context, request, &reply);
    if (status.ok()) return absl::OkStatus();
    absl::Status result(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
    if (absl::IsUnavailable(result) || absl::IsDeadlineExceeded(result))
      result = At(result, "server ", Escape(target_));
    ErrorDetails details = ReadErrorDetails(status);
    // A gradient step that seems to have failed may have been taken.
    if (std::is_same_v<In, v1::LearnRequest>) details.retryable = false;
    return WithErrorDetails(result, details);
  }

  // Waits until `until` or a reconnection. gRPC reconnects only while a thread waits inside it.
  void Wait(Clock::time_point until) const {
    if (channel_->GetState(/*try_to_connect=*/true) == GRPC_CHANNEL_READY) {
      std::this_thread::sleep_until(until);
    } else {
      channel_->WaitForConnected(until);
    }
  }

 private:
  std::string target_;
  std::string token_;
  std::shared_ptr<grpc::Channel> channel_;
  std::tuple<std::unique_ptr<Stub>, std::unique_ptr<AdminStub>> stubs_;
};

}  // namespace

class Client::Servers {
 public:
  Servers(const std::string& targets, const ClientOptions& options) : options_(options) {
    KeepGrpcRunning();
    const auto credentials = MakeCredentials(options.tls);
    setup_status_ = credentials.status();
    if (!setup_status_.ok()) return;
    for (const absl::string_view target : absl::StrSplit(targets, ',')) {
      servers_.emplace_back(std::string(absl::StripAsciiWhitespace(target)), options, *credentials);
    }
  }

  template <typename Service, typename In, typename Out>
  absl::Status Call(Method<Service, In, Out> method, const In& request, Out& reply) {
    if (!setup_status_.ok()) return setup_status_;
    const Clock::time_point deadline = Clock::now() + options_.timeout;
    const size_t first = turn_++;
    Backoff backoff(options_.retries, options_.backoff, deadline);
    for (size_t round = 0;; ++round) {
      absl::Status retryable;
      absl::Status status;
      for (size_t i = 0; i < servers_.size(); ++i) {
        status = servers_[(first + i) % servers_.size()].Call(method, request, reply, deadline);
        if (status.ok() || std::is_same_v<In, v1::LearnRequest>) return status;
        // During a rollout, another server may have the model or the version.
        if (absl::IsNotFound(status)) continue;
        if (!GetErrorDetails(status).retryable) return status;
        retryable = status;
      }
      if (retryable.ok()) return status;
      const std::optional<Clock::time_point> next = backoff.Next(Clock::now());
      if (!next) return retryable;
      servers_[(first + round) % servers_.size()].Wait(*next);
    }
  }

  template <typename Service, typename In, typename Out>
  absl::StatusOr<Out> Call(Method<Service, In, Out> method, const In& request) {
    Out reply;
    if (auto status = Call(method, request, reply); !status.ok()) return status;
    return reply;
  }

 private:
  const ClientOptions options_;
  absl::Status setup_status_;
  std::vector<Server> servers_;
  std::atomic<size_t> turn_ = 0;
};

Client::Client(const std::string& targets, const ClientOptions& options)
    : servers_(std::make_unique<Servers>(targets, options)) {}

Client::~Client() = default;

absl::StatusOr<v1::PredictResponse> Client::Predict(const v1::PredictRequest& request) const {
  v1::PredictResponse reply;
  if (auto status = Predict(request, reply); !status.ok()) return status;
  return reply;
}

absl::Status Client::Predict(const v1::PredictRequest& request, v1::PredictResponse& reply) const {
  absl::Status status = servers_->Call(&Stub::Predict, request, reply);
  if (!status.ok()) return status;
  for (const v1::Tensor& tensor : reply.outputs()) status.Update(CheckTensor(tensor));
  return status;
}

absl::StatusOr<v1::ModelMetadata> Client::GetModelMetadata(const std::string& model,
                                                           int64_t version) const {
  v1::GetModelMetadataRequest request;
  request.set_model(model);
  request.set_version(version);
  return servers_->Call(&Stub::GetModelMetadata, request);
}

absl::StatusOr<v1::ListModelsResponse> Client::ListModels() const {
  return servers_->Call(&Stub::ListModels, v1::ListModelsRequest());
}

absl::StatusOr<v1::ServerStatus> Client::GetStatus() const {
  return servers_->Call(&AdminStub::GetStatus, v1::GetStatusRequest());
}

absl::StatusOr<v1::ServerStatus> Client::Load(const std::string& model, int64_t version) const {
  return servers_->Call(&AdminStub::Load, MakeVersionRequest(model, version));
}

absl::StatusOr<v1::ServerStatus> Client::Unload(const std::string& model, int64_t version) const {
  return servers_->Call(&AdminStub::Unload, MakeVersionRequest(model, version));
}

absl::StatusOr<v1::LearnResponse> Client::Learn(const v1::LearnRequest& request) const {
  return servers_->Call(&AdminStub::Learn, request);
}

}  // namespace sparch::client
