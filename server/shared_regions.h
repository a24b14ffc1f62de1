#pragma once

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <chrono>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "base/mutex.h"
#include "server/request_memory.h"

namespace sparch::server {

// Gives a parser private copies of the bytes of a request, which its client may be changing.
class RegionStream final : public google::protobuf::io::CopyingInputStream {
 public:
  explicit RegionStream(std::span<const std::byte> request) : rest_(request) {}

  int Read(void* buffer, int size) override;
  int Skip(int count) override;

 private:
  std::span<const std::byte> rest_;
};

// Maps the memory that clients on this host share with the server. A client passes each region over
// a connection of its own, and the region is unmapped once that closes and no request uses it.
// inference.proto describes the exchange. Thread-safe.
class SharedRegions {
 public:
  static constexpr size_t kMaxRegions = 256;

  // `memory` must outlive the result.
  static absl::StatusOr<std::unique_ptr<SharedRegions>> Start(const RequestMemory& memory,
                                                              size_t max_request_bytes);
  ~SharedRegions();

  const std::string& socket_name() const { return socket_name_; }
  // Any process can list the names of sockets, so only one that also has this may register.
  const std::string& secret() const { return secret_; }

  // Returns the region, if a request of that size may lie at its start.
  absl::StatusOr<Lease> Find(uint64_t region, uint64_t request_bytes) const;

 private:
  struct Connection {
    Descriptor socket;
    uint64_t region = 0;  // 0 until it has registered one
  };

  SharedRegions(const RequestMemory& memory, size_t max_request_bytes, std::string socket_name,
                Descriptor listener);

  void Run(const std::stop_token& stop);
  void Accept();
  // Handles a connection's only message. Returns false if the connection is to be closed.
  bool Serve(Connection& connection);
  absl::StatusOr<uint64_t> Register(const Descriptor& file);
  void Unregister(uint64_t region);
  // Returns the most that all regions may take. It shrinks when models load.
  size_t MaxBytes() const;

  const RequestMemory& memory_;
  const size_t max_request_bytes_;
  const std::string socket_name_;
  const std::string secret_;
  const Descriptor listener_;

  mutable Mutex mutex_;
  std::map<uint64_t, Lease> regions_ ABSL_GUARDED_BY(mutex_);

  // Only the thread uses these three.
  std::list<Connection> connections_;
  size_t registered_bytes_ = 0;
  std::chrono::steady_clock::time_point next_warning_;
  std::jthread thread_;
};

}  // namespace sparch::server
