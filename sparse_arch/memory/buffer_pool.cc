#include "sparch/memory.h"

#include <algorithm>
#include <bit>
#include <map>
#include <vector>

#include "base/mutex.h"
#include "base/text.h"

namespace sparch {
namespace {

// There are four sizes per doubling, so buffers are often reused and at most a quarter is wasted.
size_t SizeClass(size_t bytes) {
  const size_t step = std::max<size_t>(std::bit_floor(bytes) / 4, 4096);
  return std::max(step, (bytes + step - 1) / step * step);
}

}  // namespace

class BufferPool::State : public std::enable_shared_from_this<State> {
 public:
  State(size_t max_bytes, Source source, size_t max_idle_bytes)
      : max_bytes_(max_bytes), max_idle_bytes_(max_idle_bytes), source_(std::move(source)) {}

  absl::StatusOr<Lease> Allocate(size_t bytes) {
    const size_t size = bytes > max_bytes_ ? bytes : std::min(SizeClass(bytes), max_bytes_);
    std::unique_ptr<PooledBuffer> buffer;
    {
      Buffers evicted;  // These are freed after the lock is released.
      const MutexLock lock(mutex_);
      if (size > max_bytes_ - leased_bytes_) {
        return absl::ResourceExhaustedError(
            Cat("no room for ", FormatBytes(bytes), " of outputs: ", FormatBytes(leased_bytes_),
                " of the ", FormatBytes(max_bytes_), " for outputs is in use"));
      }
      leased_bytes_ += size;
      buffer = TakeIdle(idle_[size]);
      if (buffer == nullptr) evicted = Evict(max_bytes_ - leased_bytes_);
    }
    if (buffer == nullptr) {
      absl::StatusOr<Memory> memory = source_(size);
      if (!memory.ok()) {
        const MutexLock lock(mutex_);
        leased_bytes_ -= size;
        return memory.status();
      }
      buffer = std::make_unique<PooledBuffer>(*std::move(memory), size);
    }
    buffer->unused = false;
    buffer->pool = shared_from_this();
    return Lease(buffer.release());
  }

  size_t leased_bytes() {
    const MutexLock lock(mutex_);
    return leased_bytes_;
  }

  size_t idle_bytes() {
    const MutexLock lock(mutex_);
    return idle_bytes_;
  }

  void FreeIdle() {
    Buffers evicted;
    const MutexLock lock(mutex_);
    evicted = Evict(0);
  }

  void FreeUnused() {
    Buffers evicted;
    const MutexLock lock(mutex_);
    for (auto& [size, idle] : idle_) {
      for (std::unique_ptr<PooledBuffer>& buffer : idle) {
        if (!std::exchange(buffer->unused, true)) continue;
        idle_bytes_ -= size;
        evicted.push_back(std::move(buffer));
      }
      std::erase(idle, nullptr);
    }
  }

 private:
  struct PooledBuffer final : Lease::Buffer {
    PooledBuffer(Memory owned, size_t size)
        : Buffer({owned.get(), size}), memory(std::move(owned)) {}

    void Release() override {
      const std::shared_ptr<State> owner = std::move(pool);
      owner->Return(std::unique_ptr<PooledBuffer>(this));
    }

    Memory memory;
    std::shared_ptr<State> pool;  // Set only while the buffer is leased.
    bool unused = false;          // It was idle at the last FreeUnused, and has been since.
  };
  using Buffers = std::vector<std::unique_ptr<PooledBuffer>>;

  void Return(std::unique_ptr<PooledBuffer> buffer) {
    const size_t size = buffer->bytes().size();
    Buffers evicted;
    const MutexLock lock(mutex_);
    evicted = Evict(max_idle_bytes_);
    leased_bytes_ -= size;
    idle_bytes_ += size;
    idle_[size].push_back(std::move(buffer));
  }

  std::unique_ptr<PooledBuffer> TakeIdle(Buffers& idle) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (idle.empty()) return nullptr;
    std::unique_ptr<PooledBuffer> buffer = std::move(idle.back());
    idle.pop_back();
    idle_bytes_ -= buffer->bytes().size();
    return buffer;
  }

  // Removes idle buffers, largest first, until at most `keep` bytes of them are left.
  Buffers Evict(size_t keep) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Buffers evicted;
    for (auto size = idle_.rbegin(); idle_bytes_ > keep; ++size) {
      while (idle_bytes_ > keep && !size->second.empty()) evicted.push_back(TakeIdle(size->second));
    }
    return evicted;
  }

  const size_t max_bytes_;
  const size_t max_idle_bytes_;
  const Source source_;
  Mutex mutex_;
  size_t leased_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t idle_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<size_t, Buffers> idle_ ABSL_GUARDED_BY(mutex_);
};

BufferPool::BufferPool(size_t max_bytes, Source source, size_t max_idle_bytes)
    : state_(std::make_shared<State>(max_bytes, std::move(source), max_idle_bytes)) {}

absl::StatusOr<Lease> BufferPool::Allocate(size_t bytes) { return state_->Allocate(bytes); }

size_t BufferPool::leased_bytes() const { return state_->leased_bytes(); }

size_t BufferPool::idle_bytes() const { return state_->idle_bytes(); }

void BufferPool::FreeIdle() { state_->FreeIdle(); }

void BufferPool::FreeUnused() { state_->FreeUnused(); }

}  // namespace sparch
