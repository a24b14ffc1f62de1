#include "sparse_arch/memory/memory_limit.h"

#include <utility>

#include "base/text.h"

namespace sparch {
namespace {

// These are in the order of MemoryUse.
constexpr std::array<const char*, kMemoryUses> kPurposes = {
    "a request's inputs", "rows from SSD or Redis", "the head",        "outputs",
    "an update",          "a larger id map",        "a gradient step", "new items"};

}  // namespace

absl::Status MemoryLimit::Take(MemoryUse use, size_t bytes) {
  bool taken = TryTake(bytes);
  if (!taken && free_idle_ && bytes <= limit_) {
    free_idle_();
    taken = TryTake(bytes);
  }
  if (taken) {
    used_.at(static_cast<size_t>(use)) += bytes;
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(Cat(
      "the server has no room for ", FormatBytes(bytes), " for ",
      kPurposes.at(static_cast<size_t>(use)), ": requests and updates hold ", FormatBytes(total_),
      " of the ", FormatBytes(limit_), " that the models leave them (--memory-limit)"));
}

bool MemoryLimit::TryTake(size_t bytes) {
  const size_t limit = limit_;
  for (size_t total = total_; bytes <= limit && total <= limit - bytes;) {
    if (total_.compare_exchange_weak(total, total + bytes)) return true;
  }
  return false;
}

void MemoryLimit::Return(MemoryUse use, size_t bytes) {
  used_.at(static_cast<size_t>(use)) -= bytes;
  total_ -= bytes;
}

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  Resize(0).IgnoreError();
  limit_ = std::move(other.limit_);
  use_ = other.use_;
  bytes_ = std::exchange(other.bytes_, 0);
  return *this;
}

absl::Status Reservation::Resize(size_t bytes) {
  if (limit_ != nullptr && bytes > bytes_) {
    if (auto status = limit_->Take(use_, bytes - bytes_); !status.ok()) return status;
  } else if (limit_ != nullptr) {
    limit_->Return(use_, bytes_ - bytes);
  }
  bytes_ = bytes;
  return absl::OkStatus();
}

BufferPool::Source ReservedFrom(std::shared_ptr<MemoryLimit> limit, MemoryUse use,
                                BufferPool::Source source) {
  return [limit = std::move(limit), use,
          source = std::move(source)](size_t bytes) -> absl::StatusOr<Memory> {
    // The memory comes last, so that it is freed before its reservation is.
    struct Block {
      Reservation reservation;
      Memory memory;
    };
    const auto block = std::make_shared<Block>(Block{{limit, use}});
    if (auto status = block->reservation.Resize(bytes); !status.ok()) return status;
    absl::StatusOr<Memory> memory = source(bytes);
    if (!memory.ok()) return memory;
    block->memory = *std::move(memory);
    return Memory(block, block->memory.get());
  };
}

}  // namespace sparch
