// sparch-server: flags, logging and signals.
#include <semaphore.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "base/keep_freed_memory.h"
#include "server/server.h"
#include "sparse_arch/version.h"

namespace sparch::server {
namespace {

void AddFlags(CLI::App& app, ServerOptions& options) {
  // A Protobuf message ends at 2 GiB, and a reply has names and shapes besides its tensors.
  constexpr size_t kMaxMessage = size_t{1536} << 20;
  const auto size = [&](const char* name, size_t& value, const char* help, size_t most) {
    app.add_option(name, value, help)
        ->transform(CLI::AsSizeValue(false).description(""))
        ->check(CLI::Range(size_t{1}, most).description(""))
        ->type_name("SIZE");
  };
  app.set_version_flag("--version", Version());
  app.option_defaults()->always_capture_default();
  app.add_option("--model", options.model_folders,
                 "A model folder, served under its name; repeatable")
      ->required()
      ->type_name("DIR")
      ->default_str("");
  app.add_option("--listen", options.listen, "Where to serve gRPC: HOST:PORT or unix:PATH");
  app.add_option("--metrics-listen", options.metrics_listen,
                 "Where to serve /metrics: HOST:PORT or off");
  app.add_option("--device", options.device, "Where tables live")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  app.add_option("--threads", options.threads, "Requests run at once; 0 means one per usable core")
      ->check(CLI::Range(0, 4096).description(""));
  app.add_option("--max-candidates", options.limits.max_candidates, "Limit per RPC")
      ->check(CLI::Range(1, 1 << 30).description(""));
  size("--max-request-bytes", options.max_request_bytes, "Limit per message, such as 64MiB",
       kMaxMessage);
  size("--max-output-bytes", options.limits.max_output_bytes, "Limit per reply", kMaxMessage);
  size("--max-reply-memory", options.max_reply_memory, "Limit for all replies in flight",
       SIZE_MAX / 2);
}

int Main(int argc, char** argv) {
  CLI::App app("Serves the sparse half of ranking models over gRPC.", "sparch-server");
  ServerOptions options;
  AddFlags(app, options);
  CLI11_PARSE(app, argc, argv);

  KeepFreedMemory();
  spdlog::set_default_logger(spdlog::stderr_color_mt("sparch"));
  spdlog::set_pattern("%Y-%m-%dT%H:%M:%S.%e%z %^%l%$ %v");
  std::signal(SIGPIPE, SIG_IGN);
  // A handler, not a mask, so that a signal during a long load still ends the process at once.
  static std::atomic<bool> serving = false;
  static sem_t stop;
  sem_init(&stop, 0, 0);
  for (const int signal : {SIGINT, SIGTERM}) {
    std::signal(signal, [](int number) {
      if (!serving.exchange(false)) _exit(128 + number);
      sem_post(&stop);
    });
  }

  const absl::StatusOr<std::unique_ptr<Server>> server = Server::Start(options);
  if (!server.ok()) {
    spdlog::error("{}", std::string(server.status().message()));
    return 1;
  }
  serving = true;
  if (const std::string& address = (*server)->metrics_address(); !address.empty()) {
    spdlog::info("serving metrics on http://{}/metrics", address);
  }
  spdlog::info("serving gRPC on {}", (*server)->address());
  while (sem_wait(&stop) != 0) {
  }
  spdlog::info("stopping");
  return 0;
}

}  // namespace
}  // namespace sparch::server

int main(int argc, char** argv) try {
  return sparch::server::Main(argc, argv);
} catch (const std::exception& error) {
  std::fprintf(stderr, "sparch-server: %s\n", error.what());
  return 1;
}
