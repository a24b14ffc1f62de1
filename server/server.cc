#include "server/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <spdlog/spdlog.h>

#include <optional>
#include <thread>

#include "base/cores.h"
#include "base/status.h"
#include "proto/keep_grpc_running.h"
#include "server/device.h"
#include "server/event.h"
#include "server/listen_address.h"
#include "server/native/service.h"
#include "sparch/v1/golden.pb.h"
#include "sparse_arch/plan/schema.h"

namespace sparch::server {
namespace {

constexpr std::chrono::seconds kDrainTime(10);

// Lets a device, which is opened first, tell the health service that it has failed.
using HealthSlot = std::atomic<grpc::HealthCheckServiceInterface*>;

class GrpcServer final : public Server {
 public:
  GrpcServer(const ServerOptions& options, const Device& device, int threads)
      : options_(options),
        threads_(threads),
        outputs_(options.max_reply_memory, device.output_memory, device.max_idle_output_bytes),
        registry_({.limits = options.limits, .executor = device.executor}, device.name, metrics_),
        scheduler_({.slots = threads}),
        native_(
            NativeService::Create({registry_, scheduler_, metrics_, outputs_, options.limits})) {}

  ~GrpcServer() override {
    if (grpc_ != nullptr) {
      grpc_->Shutdown(std::chrono::system_clock::now() + kDrainTime);
      native_->Drain();
    }
    if (queue_ != nullptr) {
      queue_->Shutdown();
      Poll();
    }
  }

  const std::string& address() const override { return address_; }
  const std::string& metrics_address() const override { return metrics_address_; }

  absl::Status LoadModels() {
    for (const std::string& folder : options_.model_folders) {
      const auto start = std::chrono::steady_clock::now();
      const absl::StatusOr<ModelHandle> model = registry_.Load(folder);
      if (!model.ok()) return model.status();
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      const Schema& schema = (*model)->engine->schema();
      spdlog::info("loaded model {} in {:.2f} s: {} tables, {}, {} golden requests passed",
                   Quote((*model)->name), time.count(), schema.tables.size(),
                   FormatBytes((*model)->engine->table_bytes()),
                   (*model)->engine->golden().requests_size());
    }
    return absl::OkStatus();
  }

  absl::Status ServeMetrics(const ListenAddress& address) {
    const absl::StatusOr<int> port = metrics_.Listen(address.numeric());
    if (!port.ok()) return port.status();
    metrics_address_ = address.WithPort(*port);
    return absl::OkStatus();
  }

  absl::Status Serve(const ListenAddress& address, HealthSlot& health_slot) {
    KeepGrpcRunning();
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    int port = 0;
    builder.AddListeningPort(address.text(), grpc::InsecureServerCredentials(), &port);
    // Otherwise a second server on the same port would silently take half of the traffic.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.SetMaxReceiveMessageSize(static_cast<int>(options_.max_request_bytes));
    // gRPC would inflate a message in full before it looks at its size.
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
    builder.RegisterService(&native_->service());
    // One queue for all threads, so that the calls of a single connection reach every core.
    queue_ = builder.AddCompletionQueue();
    grpc_ = builder.BuildAndStart();
    if (grpc_ == nullptr) return absl::UnavailableError(Cat("cannot listen on ", address.text()));
    address_ = address.WithPort(port);

    grpc::HealthCheckServiceInterface& health = *grpc_->GetHealthCheckService();
    health_slot = &health;
    health.SetServingStatus(NativeService::kName, true);
    for (const ModelHandle& model : registry_.List()) health.SetServingStatus(model->name, true);
    // One more than may compute: see Scheduler.
    const int pollers = threads_ + 1;
    native_->Start(*queue_, 2 * pollers);
    for (int i = 0; i < pollers; ++i) pollers_.emplace_back([this] { Poll(); });
    return absl::OkStatus();
  }

 private:
  void Poll() {
    void* tag = nullptr;
    bool ok = false;
    while (queue_->Next(&tag, &ok)) (*static_cast<Event*>(tag))(ok);
  }

  const ServerOptions options_;
  const int threads_;
  std::string address_;
  std::string metrics_address_;
  // Each of these outlives those after it.
  Metrics metrics_;
  BufferPool outputs_;
  Registry registry_;
  Scheduler scheduler_;
  std::unique_ptr<NativeService> native_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> grpc_;
  std::vector<std::jthread> pollers_;
};

absl::StatusOr<std::optional<ListenAddress>> ProbeMetrics(const std::string& text,
                                                          const ListenAddress& grpc) {
  if (text == "off") return std::nullopt;
  absl::StatusOr<ListenAddress> address = ListenAddress::Probe(text);
  if (!address.ok()) return address.status();
  if (address->is_unix() || address->numeric().starts_with('[')) {
    return Invalid("metrics are served on IPv4 only, not ", Escape(text));
  }
  if (address->numeric() == grpc.numeric() && !grpc.numeric().ends_with(":0")) {
    return Invalid(grpc.numeric(), " is also given to --listen");
  }
  return *std::move(address);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options) {
  if (options.max_reply_memory < options.limits.max_output_bytes) {
    return Invalid("--max-reply-memory is less than --max-output-bytes");
  }
  // Before the models, which may take minutes.
  const auto address = ListenAddress::Probe(options.listen);
  if (!address.ok()) return At(address.status(), "--listen");
  const auto metrics = ProbeMetrics(options.metrics_listen, *address);
  if (!metrics.ok()) return At(metrics.status(), "--metrics-listen");

  const int threads = options.threads > 0 ? options.threads : UsableCores();
  const auto health = std::make_shared<HealthSlot>();
  const auto device = OpenDevice(options.device, threads, [health](const absl::Status& failure) {
    spdlog::critical("{}", std::string(failure.message()));
    health->load()->Shutdown();  // every name becomes NOT_SERVING
  });
  if (!device.ok()) return device.status();
  spdlog::info("pooling on {}; {} request threads", device->description, threads);

  auto server = std::make_unique<GrpcServer>(options, *device, threads);
  absl::Status status = server->LoadModels();
  if (status.ok() && metrics->has_value()) status = server->ServeMetrics(**metrics);
  if (status.ok()) status = server->Serve(*address, *health);
  if (!status.ok()) return status;
  return server;
}

}  // namespace sparch::server
