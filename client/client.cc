#include "sparch/client.h"

#include <grpcpp/grpcpp.h>

#include <atomic>
#include <random>
#include <thread>

#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/status.h"
#include "proto/keep_grpc_running.h"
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
    return Invalid("TLS: a client's certificate and its key go together");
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

v1::VersionRequest NameVersion(const std::string& model, int64_t version) {
  v1::VersionRequest request;
  request.set_model(model);
  request.set_version(version);
  return request;
}

bool IsLoopback(std::string_view target) {
  return target.starts_with("127.") || target.starts_with("localhost:") ||
         target.starts_with("[::1]:");
}

// A server that stops cancels the calls that it had not taken up. gRPC's refusal of a message that
// is too large has the code of an overload.
bool IsPassing(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsCancelled(status) ||
         (absl::IsResourceExhausted(status) &&
          status.message().find("larger than max") == absl::string_view::npos);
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
    // gRPC would send even these through $http_proxy.
    if (IsLoopback(target_)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    // Or a new client would inherit the wait of another that has found this address down.
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
    arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
    // Despite its name, how long a connection may take.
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
    const absl::Status result(static_cast<absl::StatusCode>(status.error_code()),
                              status.error_message());
    const bool unreachable = absl::IsUnavailable(result) || absl::IsDeadlineExceeded(result);
    return unreachable ? At(result, "server ", Escape(target_)) : result;
  }

  // Reconnecting needs a thread inside gRPC, so this waits there, and ends once it is connected.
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
    setup_ = credentials.status();
    if (!setup_.ok()) return;
    for (const absl::string_view target : absl::StrSplit(targets, ',')) {
      servers_.emplace_back(std::string(absl::StripAsciiWhitespace(target)), options, *credentials);
    }
  }

  template <typename Service, typename In, typename Out>
  absl::Status Call(Method<Service, In, Out> method, const In& request, Out& reply) {
    if (!setup_.ok()) return setup_;
    const Clock::time_point deadline = Clock::now() + options_.timeout;
    const size_t first = turn_++;
    std::chrono::microseconds backoff = options_.backoff;
    for (int round = 0;; ++round) {
      absl::Status passing;
      absl::Status status;
      for (size_t i = 0; i < servers_.size(); ++i) {
        status = servers_[(first + i) % servers_.size()].Call(method, request, reply, deadline);
        if (std::is_same_v<In, v1::LearnRequest>) return status;
        // During a rollout, another server may have the model or the version.
        if (!IsPassing(status) && !absl::IsNotFound(status)) return status;
        if (IsPassing(status)) passing = status;
      }
      if (passing.ok()) return status;
      thread_local std::minstd_rand jitter(std::random_device{}());
      const Clock::time_point next =
          Clock::now() + backoff * std::uniform_int_distribution(75, 125)(jitter) / 100;
      if (round >= options_.retries || next >= deadline) return passing;
      servers_[(first + static_cast<size_t>(round)) % servers_.size()].Wait(next);
      backoff = std::min<std::chrono::microseconds>(2 * backoff, std::chrono::seconds(2));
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
  absl::Status setup_;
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
  return servers_->Call(&AdminStub::Load, NameVersion(model, version));
}

absl::StatusOr<v1::ServerStatus> Client::Unload(const std::string& model, int64_t version) const {
  return servers_->Call(&AdminStub::Unload, NameVersion(model, version));
}

absl::StatusOr<v1::LearnResponse> Client::Learn(const v1::LearnRequest& request) const {
  return servers_->Call(&AdminStub::Learn, request);
}

}  // namespace sparch::client
