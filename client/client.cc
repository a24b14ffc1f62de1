#include "sparch/client.h"

#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <atomic>
#include <deque>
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
using Method = std::unique_ptr<grpc::ClientAsyncResponseReader<Out>> (Service::*)(
    grpc::ClientContext*, const In&, grpc::CompletionQueue*);

// A server that has been silent for the interval while a call waits is pinged. If it does not
// answer within the timeout, its calls fail as UNAVAILABLE, and it gets no more until it
// reconnects.
constexpr std::chrono::milliseconds kPingInterval(1000);
constexpr std::chrono::milliseconds kPingTimeout(2000);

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

// Returns whether `target` is a name, which may stand for several servers.
bool MayBeSeveral(std::string_view target) {
  return !target.starts_with("unix:") && !target.starts_with("localhost:") &&
         !target.starts_with('[') &&
         target.find_first_not_of("0123456789.:") != std::string_view::npos;
}

// Adds the reason for which a call was first retried. Its last attempt may just have lacked time.
absl::Status WithFirstFailure(const absl::Status& last, const absl::Status& first) {
  if (first.ok() || first.message() == last.message()) return last;
  return WithErrorDetails(
      {last.code(), Cat(last.message(), "; an earlier attempt failed with: ", first.message())},
      GetErrorDetails(last));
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
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kPingInterval.count());
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeout.count());
    // Servers of release 0.1, and many proxies, close a connection after a few pings in a row.
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 2);
    arguments.SetLoadBalancingPolicyName("round_robin");
    channel_ = grpc::CreateCustomChannel(target_, credentials, arguments);
    stubs_ = {v1::Inference::NewStub(channel_), v1::Admin::NewStub(channel_)};
  }

  const std::string& target() const { return target_; }

  template <typename Service, typename In, typename Out>
  absl::Status Call(Method<Service, In, Out> method, const In& request, Out& reply,
                    Clock::time_point deadline) const {
    grpc::ClientContext context;
    context.set_deadline(deadline);
    if ((std::is_same_v<In, v1::VersionRequest> || std::is_same_v<In, v1::LearnRequest>) &&
        !token_.empty())
      context.AddMetadata("authorization", "Bearer " + token_);
    grpc::CompletionQueue queue;
    grpc::Status status;
    last_call_ = Clock::now();
    const auto call =
        (*std::get<std::unique_ptr<Service>>(stubs_).*method)(&context, request, &queue);
    call->Finish(&reply, &status, /*tag=*/&status);
    void* tag = nullptr;
    bool parsed = false;
    while (queue.AsyncNext(&tag, &parsed, Clock::now() + kPingInterval) ==
           grpc::CompletionQueue::TIMEOUT)
      SendHeartbeat(deadline);
    if (status.ok())
      return parsed ? absl::OkStatus() : absl::InternalError("the reply is not a valid message");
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
  // gRPC stops after two pings in a row. During a long call, a small one lets it go on.
  void SendHeartbeat(Clock::time_point deadline) const {
    const Clock::time_point now = Clock::now();
    if (now - last_call_.load() < kPingInterval) return;
    last_call_ = now;
    grpc::ClientContext context;
    // The call only has to be sent, so its reply is not worth a long wait.
    context.set_deadline(std::min(deadline, now + kPingInterval / 10));
    v1::ListModelsResponse ignored;
    std::get<std::unique_ptr<Stub>>(stubs_)->ListModels(&context, {}, &ignored);
  }

  std::string target_;
  std::string token_;
  std::shared_ptr<grpc::Channel> channel_;
  std::tuple<std::unique_ptr<Stub>, std::unique_ptr<AdminStub>> stubs_;
  mutable std::atomic<Clock::time_point> last_call_;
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
    one_name_ = servers_.size() == 1 && MayBeSeveral(servers_[0].target());
  }

  template <typename Service, typename In, typename Out>
  absl::Status Call(Method<Service, In, Out> method, const In& request, Out& reply) {
    if (!setup_status_.ok()) return setup_status_;
    const Clock::time_point deadline = options_.timeout < std::chrono::years(100)
                                           ? Clock::now() + options_.timeout
                                           : Clock::time_point::max();
    const size_t first = turn_++;
    Backoff backoff(options_.retries, options_.backoff, deadline);
    absl::Status first_retryable;
    for (size_t round = 0;; ++round) {
      absl::Status retryable;
      absl::Status status;
      // gRPC sends a second attempt to the name's next address, so that need not wait.
      const size_t attempts = one_name_ && round == 0 && options_.retries > 0 ? 2 : servers_.size();
      for (size_t i = 0; i < attempts; ++i) {
        status = servers_[(first + i) % servers_.size()].Call(method, request, reply, deadline);
        if (status.ok() || std::is_same_v<In, v1::LearnRequest>) return status;
        // During a rollout, another server may have the model or the version.
        if (absl::IsNotFound(status)) continue;
        if (absl::IsDeadlineExceeded(status)) return WithFirstFailure(status, first_retryable);
        if (!GetErrorDetails(status).retryable) return status;
        retryable = status;
        first_retryable.Update(status);
      }
      if (retryable.ok()) return status;
      const std::optional<Clock::time_point> next = backoff.Next(Clock::now());
      if (!next) return WithFirstFailure(retryable, first_retryable);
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
  bool one_name_ = false;
  std::deque<Server> servers_;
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
  absl::Status status = servers_->Call(&Stub::AsyncPredict, request, reply);
  if (!status.ok()) return status;
  for (const v1::Tensor& tensor : reply.outputs()) status.Update(CheckTensor(tensor));
  return status;
}

absl::StatusOr<v1::ModelMetadata> Client::GetModelMetadata(const std::string& model,
                                                           int64_t version) const {
  v1::GetModelMetadataRequest request;
  request.set_model(model);
  request.set_version(version);
  return servers_->Call(&Stub::AsyncGetModelMetadata, request);
}

absl::StatusOr<v1::ListModelsResponse> Client::ListModels() const {
  return servers_->Call(&Stub::AsyncListModels, v1::ListModelsRequest());
}

absl::StatusOr<v1::ServerStatus> Client::GetStatus() const {
  return servers_->Call(&AdminStub::AsyncGetStatus, v1::GetStatusRequest());
}

absl::StatusOr<v1::ServerStatus> Client::Load(const std::string& model, int64_t version) const {
  return servers_->Call(&AdminStub::AsyncLoad, MakeVersionRequest(model, version));
}

absl::StatusOr<v1::ServerStatus> Client::Unload(const std::string& model, int64_t version) const {
  return servers_->Call(&AdminStub::AsyncUnload, MakeVersionRequest(model, version));
}

absl::StatusOr<v1::LearnResponse> Client::Learn(const v1::LearnRequest& request) const {
  return servers_->Call(&AdminStub::AsyncLearn, request);
}

}  // namespace sparch::client
