#include "server/listen_address.h"

#include <netdb.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <memory>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "base/status.h"

namespace sparch::server {
namespace {

constexpr std::string_view kUnix = "unix:";

absl::Status ProbeUnix(std::string path) {
  if (path.starts_with("//")) path.erase(0, 2);
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof(address.sun_path)) {
    return Invalid("a socket's path has 1 to ", sizeof(address.sun_path) - 1, " bytes");
  }
  path.copy(address.sun_path, path.size());
  const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (fd < 0) return ErrnoError("socket");
  const absl::Cleanup closer = [fd] { close(fd); };
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);

  struct stat info{};
  if (stat(path.c_str(), &info) != 0) {
    if (bind(fd, generic, sizeof(address)) != 0) return ErrnoError("bind");
    unlink(path.c_str());
    return absl::OkStatus();
  }
  if (!S_ISSOCK(info.st_mode)) return Invalid("the path exists, and is not a socket");
  // A socket that refuses was left by a server that is gone.
  if (connect(fd, generic, sizeof(address)) != 0 && errno == ECONNREFUSED) return absl::OkStatus();
  return absl::AlreadyExistsError("Address already in use");
}

absl::Status TryBind(const addrinfo& address) {
  const int fd = socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (fd < 0) return ErrnoError("socket");
  const absl::Cleanup closer = [fd] { close(fd); };
  const int on = 1;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  if (bind(fd, address.ai_addr, address.ai_addrlen) == 0) return absl::OkStatus();
  return errno == EADDRINUSE ? absl::AlreadyExistsError("Address already in use")
                             : ErrnoError("bind");
}

// Returns a numeric address that can be bound, IPv4 if there is one.
absl::StatusOr<std::string> ProbeTcp(const std::string& text) {
  const size_t colon = text.rfind(':');
  uint32_t port = 0;
  if (colon == 0 || colon == std::string::npos ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) || port > 65535) {
    return Invalid("expected HOST:PORT or unix:PATH");
  }
  std::string host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);

  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), Cat(port).c_str(), &hints, &found); error != 0) {
    return Invalid(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  absl::StatusOr<std::string> result;
  for (const addrinfo* address = found; address != nullptr; address = address->ai_next) {
    absl::Status status = TryBind(*address);
    if (absl::IsAlreadyExists(status)) return status;
    if (result.ok() && (!status.ok() || !result->starts_with('['))) continue;
    if (!status.ok()) {
      result = status;
      continue;
    }
    std::array<char, NI_MAXHOST> number{};
    getnameinfo(address->ai_addr, address->ai_addrlen, number.data(), number.size(), nullptr, 0,
                NI_NUMERICHOST);
    result = address->ai_family == AF_INET6 ? Cat("[", number.data(), "]:", port)
                                            : Cat(number.data(), ":", port);
  }
  return result;
}

}  // namespace

absl::StatusOr<ListenAddress> ListenAddress::Probe(const std::string& text) {
  absl::StatusOr<std::string> numeric = "";
  if (!text.starts_with(kUnix)) {
    numeric = ProbeTcp(text);
  } else if (auto status = ProbeUnix(text.substr(kUnix.size())); !status.ok()) {
    numeric = status;
  }
  if (!numeric.ok()) return At(numeric.status(), "cannot listen on ", Escape(text));
  return ListenAddress(text, *std::move(numeric));
}

std::string ListenAddress::WithPort(int port) const {
  return is_unix() ? text_ : Cat(text_.substr(0, text_.rfind(':') + 1), port);
}

}  // namespace sparch::server
