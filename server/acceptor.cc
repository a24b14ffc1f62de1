#include "server/acceptor.h"

#include <poll.h>
#include <sys/socket.h>

#include "base/status.h"
#include "server/log.h"

namespace sparch::server {
namespace {

constexpr std::chrono::milliseconds kAcceptRetryDelay(50);
constexpr std::chrono::seconds kAcceptWarningInterval(10);

}  // namespace

Acceptor::Acceptor(ListeningSockets listening, int threads, Handler handler)
    : listening_(std::move(listening)), handler_(std::move(handler)) {
  for (int i = 0; i < threads; ++i)
    threads_.emplace_back([this](const std::stop_token& stop) { Run(stop); });
}

Acceptor::~Acceptor() {
  for (std::jthread& thread : threads_) thread.request_stop();
  // This refuses new connections, and wakes the threads.
  for (const Descriptor& socket : listening_.sockets) shutdown(socket.get(), SHUT_RDWR);
}

void Acceptor::Run(const std::stop_token& stop) {
  std::vector<pollfd> waits;
  waits.reserve(listening_.sockets.size());
  for (const Descriptor& socket : listening_.sockets) waits.push_back({socket.get(), POLLIN, 0});
  while (!stop.stop_requested()) {
    // The timeout is for sandboxes in which shutting a listening socket down wakes nobody.
    poll(waits.data(), waits.size(), /*timeout=*/1000);
    for (const pollfd& wait : waits) {
      if (wait.revents == 0 || stop.stop_requested()) continue;
      Descriptor connection(accept4(wait.fd, nullptr, nullptr, SOCK_CLOEXEC));
      if (connection.valid()) {
        if (auto status = handler_(std::move(connection), stop); !status.ok()) Warn(status);
      } else if (errno != EAGAIN && errno != ECONNABORTED && !stop.stop_requested()) {
        Warn(ErrnoError("accept"));
        std::this_thread::sleep_for(kAcceptRetryDelay);
      }
    }
  }
}

void Acceptor::Warn(const absl::Status& why) {
  const auto now = std::chrono::steady_clock::now();
  if (now < next_warning_.load()) return;
  next_warning_ = now + kAcceptWarningInterval;
  Log(Level::kWarning, "cannot take a connection", {{"error", std::string(why.message())}});
}

}  // namespace sparch::server
