#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace sparch::server {

// Somewhere that this process may listen.
class ListenAddress {
 public:
  // Takes HOST:PORT, [IPV6]:PORT or unix:PATH, and checks that it is free. The listening libraries
  // would not name the cause, and gRPC would take a live server's socket file from it.
  static absl::StatusOr<ListenAddress> Probe(const std::string& text);

  bool is_unix() const { return numeric_.empty(); }
  // As it was given.
  const std::string& text() const { return text_; }
  // With the host as a number.
  const std::string& numeric() const { return numeric_; }
  // The text, with the port that the system chose for port 0.
  std::string WithPort(int port) const;

 private:
  ListenAddress(std::string text, std::string numeric)
      : text_(std::move(text)), numeric_(std::move(numeric)) {}

  std::string text_;
  std::string numeric_;
};

}  // namespace sparch::server
