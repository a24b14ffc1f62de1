#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "base/mutex.h"
#include "sparch/v1/inference.pb.h"

namespace sparch::client {

// Keeps the memory that a client shares with one server. Each call in flight has a region to
// itself, and so has each reply that lies in one. The Python client does the same. Thread-safe.
class RegionPool : public std::enable_shared_from_this<RegionPool> {
 public:
  struct Region {
    ~Region();

    std::span<std::byte> bytes;
    Descriptor connection;  // The server keeps the region for as long as this is open.
    uint64_t number = 0;
    // Set this once the server has answered. Otherwise it may still write to the region.
    bool reusable = false;
    // The size of the last reply's message. If the outputs did not fit, the region is replaced.
    size_t reply_bytes = 0;
  };

  // Returns a region with room for a request, which comes back to the pool when it is released. A
  // null one means that memory is short, and that the call should do without.
  absl::StatusOr<std::shared_ptr<Region>> Take(
      size_t request_bytes, std::chrono::system_clock::time_point deadline,
      absl::FunctionRef<absl::StatusOr<v1::RegionSocket>()> ask_for_socket);

 private:
  std::shared_ptr<Region> Lend(std::unique_ptr<Region> region);

  Mutex mutex_;
  std::vector<std::unique_ptr<Region>> idle_ ABSL_GUARDED_BY(mutex_);
  std::chrono::steady_clock::time_point next_registration_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparch::client
