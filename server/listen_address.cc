#include "server/listen_address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <memory>
#include <set>

#include "absl/strings/numbers.h"
#include "base/status.h"

namespace sparch::server {
namespace {

constexpr std::string_view kUnix = "unix:";

absl::Status AddressInUse() { return absl::AlreadyExistsError("Address already in use"); }

Descriptor NewSocket(int family) {
  return Descriptor(socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

absl::Status AddSocket(const sockaddr* address, socklen_t size, ListeningSockets& out) {
  Descriptor socket = NewSocket(address->sa_family);
  if (!socket.valid()) return ErrnoError("socket");
  const int on = 1;
  const int off = 0;
  setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  if (address->sa_family == AF_INET6)
    setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
  // The system cuts the backlog to the longest that it allows.
  if (bind(socket.get(), address, size) != 0 || listen(socket.get(), INT_MAX) != 0)
    return errno == EADDRINUSE ? AddressInUse() : ErrnoError("bind");
  out.sockets.push_back(std::move(socket));
  return absl::OkStatus();
}

absl::Status OpenUnix(std::string path, ListeningSockets& out) {
  if (path.starts_with("//")) path.erase(0, 2);
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof(address.sun_path)) {
    return Invalid("a socket's path has 1 to ", sizeof(address.sun_path) - 1, " bytes");
  }
  path.copy(address.sun_path, path.size());
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);

  if (struct stat info{}; stat(path.c_str(), &info) == 0) {
    if (!S_ISSOCK(info.st_mode)) return Invalid("the path exists, and is not a socket");
    // A socket that refuses was left by a server that is gone.
    const Descriptor probe = NewSocket(AF_UNIX);
    if (connect(probe.get(), generic, sizeof(address)) == 0 || errno != ECONNREFUSED)
      return AddressInUse();
    unlink(path.c_str());
  }
  out.path = path;
  return AddSocket(generic, sizeof(address), out);
}

std::string NumericHost(const addrinfo& address) {
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(address.ai_addr, address.ai_addrlen, host.data(), host.size(), nullptr, 0,
              NI_NUMERICHOST);
  return address.ai_family == AF_INET6 ? Cat("[", host.data(), "]") : host.data();
}

// Listens on `out.port`, and sets that if it is 0. A port has the same place in both families.
absl::Status AddTcpSocket(sockaddr* address, socklen_t size, ListeningSockets& out) {
  in_port_t& port = reinterpret_cast<sockaddr_in*>(address)->sin_port;
  port = htons(static_cast<uint16_t>(out.port));
  if (auto status = AddSocket(address, size, out); !status.ok()) return status;
  getsockname(out.sockets.back().get(), address, &size);
  out.port = ntohs(port);
  return absl::OkStatus();
}

// The wildcard of IPv6 takes both families. That of IPv4 serves a system without IPv6.
absl::Status AddWildcardSocket(ListeningSockets& out) {
  sockaddr_in6 both{.sin6_family = AF_INET6};
  absl::Status status = AddTcpSocket(reinterpret_cast<sockaddr*>(&both), sizeof(both), out);
  if (status.ok() || absl::IsAlreadyExists(status)) return status;
  sockaddr_in only{.sin_family = AF_INET};
  return AddTcpSocket(reinterpret_cast<sockaddr*>(&only), sizeof(only), out);
}

absl::Status OpenTcp(const std::string& text, ListeningSockets& out) {
  const size_t colon = text.rfind(':');
  uint32_t port = 0;
  if (colon == 0 || colon == std::string::npos ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) || port > 65535) {
    return Invalid("expected HOST:PORT or unix:PATH");
  }
  std::string host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);

  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found); error != 0) {
    return Invalid(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  out.port = static_cast<int>(port);
  std::set<std::string> seen;
  absl::Status status;
  for (const addrinfo* address = found; address != nullptr; address = address->ai_next) {
    const std::string number = NumericHost(*address);
    if (!seen.insert(number).second) continue;
    status = number == "0.0.0.0" || number == "[::]"
                 ? AddWildcardSocket(out)
                 : AddTcpSocket(address->ai_addr, address->ai_addrlen, out);
    if (absl::IsAlreadyExists(status) && port != 0) return status;
    if (status.ok() && (out.numeric.empty() || out.numeric.starts_with('[')))
      out.numeric = Cat(number, ":", port);
  }
  // A name may have addresses that this machine lacks, as localhost does where IPv6 is off.
  return out.sockets.empty() ? status : absl::OkStatus();
}

}  // namespace

ListeningSockets::~ListeningSockets() {
  if (!sockets.empty() && !path.empty()) unlink(path.c_str());
}

absl::StatusOr<ListenAddress> ListenAddress::Probe(const std::string& text) {
  const absl::StatusOr<ListeningSockets> opened = Open(text);
  if (!opened.ok()) return opened.status();
  return ListenAddress(text, opened->numeric);
}

absl::StatusOr<ListeningSockets> ListenAddress::Open(const std::string& text) {
  ListeningSockets opened;
  const absl::Status status =
      text.starts_with(kUnix) ? OpenUnix(text.substr(kUnix.size()), opened) : OpenTcp(text, opened);
  if (!status.ok()) return At(status, "cannot listen on ", Escape(text));
  return opened;
}

std::string ListenAddress::WithPort(int port) const {
  return is_unix() ? text_ : Cat(text_.substr(0, text_.rfind(':') + 1), port);
}

}  // namespace sparch::server
