#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace sparch::server {

// An address on which this process may listen.
class ListenAddress {
 public:
  // Takes HOST:PORT, [IPV6]:PORT or unix:PATH, and checks that it is free. The listening libraries
  // would not name the cause, and gRPC would take a live server's socket file from it.
  static absl::StatusOr<ListenAddress> Probe(const std::string& text);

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
