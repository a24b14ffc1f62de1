#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"

namespace sparch::server {

// The POSIX shared memory that clients have registered. Thread-safe.
//
// Regions are read and written with system calls, and never mapped: a client can shrink its object
// at any time, and touching a mapping past the end would kill the server.
class SharedMemory {
 public:
  static constexpr size_t kMaxRegions = 256;

  struct Description {
    std::string name;
    std::string key;
    uint64_t offset = 0;
    uint64_t size = 0;
  };

  // A region stays usable after it is unregistered.
  class Region {
   public:
    Region(Description description, int fd) : description_(std::move(description)), fd_(fd) {}
    Region(const Region&) = delete;
    Region& operator=(const Region&) = delete;
    ~Region();

    const Description& description() const { return description_; }
    absl::Status CheckRange(uint64_t offset, uint64_t size) const;
    // The range must have passed CheckRange.
    absl::Status Read(uint64_t offset, std::span<std::byte> out) const;
    absl::Status Write(uint64_t offset, std::span<const std::byte> bytes) const;

   private:
    Description description_;
    int fd_;
  };

  absl::Status Register(const Description& description);
  // An empty name unregisters every region.
  void Unregister(const std::string& name);
  absl::StatusOr<std::shared_ptr<const Region>> Find(std::string_view name) const;
  std::vector<Description> List() const;

 private:
  mutable Mutex mutex_;
  std::map<std::string, std::shared_ptr<const Region>, std::less<>> regions_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparch::server
