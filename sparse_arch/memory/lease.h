#pragma once

#include <atomic>
#include <cstddef>
#include <span>
#include <utility>

#include "absl/status/statusor.h"

namespace sparch {

// A shared hold on a buffer. When the last copy goes, on whatever thread, the buffer returns to
// its allocator. Copying allocates nothing.
class Lease {
 public:
  // What an allocator implements.
  class Buffer {
   public:
    explicit Buffer(std::span<std::byte> bytes) : bytes_(bytes) {}
    std::span<std::byte> bytes() const { return bytes_; }

   protected:
    virtual ~Buffer() = default;
    // No lease holds the buffer any more. It may be leased again.
    virtual void Release() = 0;

   private:
    friend class Lease;
    std::span<std::byte> bytes_;
    std::atomic<size_t> holds_ = 0;
  };

  Lease() = default;
  explicit Lease(Buffer* buffer) : buffer_(buffer) {
    if (buffer_ != nullptr) buffer_->holds_.fetch_add(1, std::memory_order_relaxed);
  }
  Lease(const Lease& other) : Lease(other.buffer_) {}
  Lease(Lease&& other) noexcept : buffer_(std::exchange(other.buffer_, nullptr)) {}
  Lease& operator=(Lease other) noexcept {
    std::swap(buffer_, other.buffer_);
    return *this;
  }
  ~Lease() { Drop(buffer_); }

  // At least as many as were asked for.
  std::span<std::byte> bytes() const {
    return buffer_ != nullptr ? buffer_->bytes() : std::span<std::byte>();
  }

  // For C interfaces that take a pointer and a function to call with it: Detach turns this hold
  // into the pointer, and Drop ends it.
  void* Detach() && { return std::exchange(buffer_, nullptr); }
  static void Drop(void* hold) {
    auto* buffer = static_cast<Buffer*>(hold);
    if (buffer != nullptr && buffer->holds_.fetch_sub(1, std::memory_order_acq_rel) == 1) {
      buffer->Release();
    }
  }

 private:
  Buffer* buffer_ = nullptr;
};

// Where a run's outputs go. Thread-safe.
class OutputAllocator {
 public:
  static constexpr size_t kAlignment = 64;
  static constexpr size_t Aligned(size_t bytes) {
    return (bytes + kAlignment - 1) / kAlignment * kAlignment;
  }

  virtual ~OutputAllocator() = default;
  // RESOURCE_EXHAUSTED if the allocator's cap has no room for `bytes` now. It never waits.
  virtual absl::StatusOr<Lease> Allocate(size_t bytes) = 0;
};

}  // namespace sparch
