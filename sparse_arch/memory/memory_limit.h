// Counts the memory that requests and updates take, so that together they fit a container.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "sparch/memory.h"

namespace sparch {

enum class MemoryUse : uint8_t {
  kScratch,  // copies of messages, rewritten ids and repeated inputs
  kStores,   // rows from SSD and Redis, and the buffers that fetch them
  kHead,     // the tensors between a head's operators
  kReplies,
  kUpdates,  // an update while it is read, checked and applied
  kIdMaps,   // what id maps have grown by since they were loaded
  kLearner,
  kItems,  // what updates have added to catalogs
};
inline constexpr size_t kMemoryUses = static_cast<size_t>(MemoryUse::kItems) + 1;

// Nothing ever waits for memory: what does not fit is refused. Thread-safe.
class MemoryLimit {
 public:
  // `free_idle` is called before a refusal, without any lock, to free what is only kept for reuse.
  explicit MemoryLimit(size_t bytes, std::function<void()> free_idle = nullptr)
      : limit_(bytes), free_idle_(std::move(free_idle)) {}

  // A lower limit takes nothing away. It only refuses more.
  void set_limit(size_t bytes) { limit_ = bytes; }
  size_t limit() const { return limit_; }
  size_t used() const { return total_; }
  size_t used(MemoryUse use) const { return used_.at(static_cast<size_t>(use)); }

 private:
  friend class Reservation;

  absl::Status Take(MemoryUse use, size_t bytes);
  bool TryTake(size_t bytes);
  void Return(MemoryUse use, size_t bytes);

  std::atomic<size_t> limit_;
  const std::function<void()> free_idle_;
  std::atomic<size_t> total_ = 0;
  std::array<std::atomic<size_t>, kMemoryUses> used_{};
};

// Some bytes of a limit, which return to it when the reservation is destroyed. Reserve memory
// before allocating it. Not thread-safe.
class Reservation {
 public:
  Reservation() = default;
  // It starts empty. With a null `limit`, everything fits.
  Reservation(std::shared_ptr<MemoryLimit> limit, MemoryUse use)
      : limit_(std::move(limit)), use_(use) {}
  Reservation(Reservation&& other) noexcept { *this = std::move(other); }
  Reservation& operator=(Reservation&& other) noexcept;
  ~Reservation() { Resize(0).IgnoreError(); }

  // Returns RESOURCE_EXHAUSTED, and stays as it is, if there is no room. Shrinking never fails.
  absl::Status Resize(size_t bytes);
  absl::Status Grow(size_t bytes) { return Resize(bytes_ + bytes); }
  size_t bytes() const { return bytes_; }

 private:
  std::shared_ptr<MemoryLimit> limit_;
  MemoryUse use_ = MemoryUse::kScratch;
  size_t bytes_ = 0;
};

// Returns a source that reserves each block for as long as the block exists.
BufferPool::Source ReservedFrom(std::shared_ptr<MemoryLimit> limit, MemoryUse use,
                                BufferPool::Source source = AllocatePages);

}  // namespace sparch
