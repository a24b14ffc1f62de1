#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/descriptor.h"

namespace sparch::server {

// Holds the non-blocking sockets that listen on one address, which may be a name for several.
struct ListeningSockets {
  ListeningSockets() = default;
  ListeningSockets(ListeningSockets&&) = default;
  // Removes the file of a unix socket.
  ~ListeningSockets();

  std::vector<Descriptor> sockets;
  std::string path;     // only for a unix socket
  int port = 0;         // only for TCP
  std::string numeric;  // only for TCP: one of the addresses, IPv4 if there is one
};

// An address on which this process may listen.
class ListenAddress {
 public:
  // Takes HOST:PORT, [IPV6]:PORT or unix:PATH, and checks that it is free.
  static absl::StatusOr<ListenAddress> Probe(const std::string& text);

  // Listens on every address of the host. 0.0.0.0 and [::] each take both IPv4 and IPv6.
  static absl::StatusOr<ListeningSockets> Open(const std::string& text);

  bool is_unix() const { return numeric_.empty(); }
  // Returns the address as it was given.
  const std::string& text() const { return text_; }
  // Returns HOST:PORT with the host as an IP address.
  const std::string& numeric() const { return numeric_; }
  // Returns the text with its port replaced, for when the system has chosen one.
  std::string WithPort(int port) const;

 private:
  ListenAddress(std::string text, std::string numeric)
      : text_(std::move(text)), numeric_(std::move(numeric)) {}

  std::string text_;
  std::string numeric_;
};

}  // namespace sparch::server
