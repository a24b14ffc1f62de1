#include "base/abstract_socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>

#include "absl/time/time.h"
#include "base/status.h"

namespace sparch {
namespace {

// `use` is bind or connect.
template <typename Use>
bool UseName(Use use, const Descriptor& socket, std::string_view name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  // The zero byte at the start is what makes the name abstract.
  const size_t size = 1 + name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return use(socket.get(), reinterpret_cast<sockaddr*>(&address),
             offsetof(sockaddr_un, sun_path) + size) == 0;
}

// Describes a message with room for exactly one descriptor. The system closes any further ones.
struct Envelope {
  Envelope(char* bytes, size_t size) : piece{bytes, size} {
    header.msg_iov = &piece;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }

  iovec piece;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

absl::StatusOr<Descriptor> ListenAbstract(std::string_view name) {
  Descriptor socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket.valid() || !UseName(bind, socket, name) || listen(socket.get(), SOMAXCONN) != 0)
    return ErrnoError("cannot listen on a unix socket");
  return socket;
}

absl::StatusOr<Descriptor> ConnectAbstract(std::string_view name,
                                           std::chrono::milliseconds timeout) {
  Descriptor socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  if (!socket.valid()) return ErrnoError("cannot make a unix socket");
  const timeval wait = absl::ToTimeval(absl::FromChrono(timeout));
  for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO})
    setsockopt(socket.get(), SOL_SOCKET, option, &wait, sizeof(wait));
  if (UseName(connect, socket, name)) return socket;
  if (errno == ECONNREFUSED) return absl::NotFoundError("nothing listens on the unix socket");
  return absl::UnavailableError(ErrnoError("cannot connect to a unix socket").message());
}

absl::Status Send(const Descriptor& socket, std::string_view bytes, const Descriptor* attached) {
  Envelope envelope(const_cast<char*>(bytes.data()), bytes.size());
  if (attached != nullptr) {
    cmsghdr* control = CMSG_FIRSTHDR(&envelope.header);
    control->cmsg_len = CMSG_LEN(sizeof(int));
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    const int number = attached->get();
    std::memcpy(CMSG_DATA(control), &number, sizeof(number));
  } else {
    envelope.header.msg_controllen = 0;
  }
  if (sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL) < 0) return ErrnoError("sendmsg");
  return absl::OkStatus();
}

absl::StatusOr<SocketMessage> Receive(const Descriptor& socket) {
  std::array<char, 1024> bytes{};
  Envelope envelope(bytes.data(), bytes.size());
  const ssize_t size = recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC);
  if (size < 0) return ErrnoError("recvmsg");
  int number = -1;
  const cmsghdr* control = CMSG_FIRSTHDR(&envelope.header);
  if (control != nullptr && control->cmsg_type == SCM_RIGHTS)
    std::memcpy(&number, CMSG_DATA(control), sizeof(number));
  SocketMessage message{{bytes.data(), static_cast<size_t>(size)}, Descriptor(number)};
  if (size == 0) return absl::UnavailableError("the peer has closed the unix socket");
  return message;
}

}  // namespace sparch
