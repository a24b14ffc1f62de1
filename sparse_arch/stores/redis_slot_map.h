#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "sparse_arch/stores/redis_commands.h"

namespace sparch {

// What a client has learned about a cluster: its nodes, which it numbers from 0, and which of them
// has each slot. An owner is only a hint, because a wrong node redirects. Thread-safe.
class RedisSlotMap {
 public:
  static constexpr int kUnknown = -1;

  explicit RedisSlotMap(const std::vector<std::string>& seeds) {
    for (std::atomic<int>& owner : owners_) owner.store(kUnknown, std::memory_order_relaxed);
    for (const std::string& address : seeds) FindOrAdd(address);
  }

  int FindOrAdd(const std::string& address) {
    const MutexLock lock(mutex_);
    const auto node = static_cast<int>(std::ranges::find(addresses_, address) - addresses_.begin());
    if (node == size_) {
      addresses_.push_back(address);
      ++size_;
    }
    return node;
  }

  int size() const { return size_; }
  std::string address(int node) const {
    const MutexLock lock(mutex_);
    return addresses_[node];
  }

  int owner(uint16_t slot) const { return owners_[slot]; }
  void set_owner(uint16_t slot, int node) { owners_[slot] = node; }
  void ForgetSlotsOf(int node) {
    for (std::atomic<int>& owner : owners_) {
      if (owner == node) owner = kUnknown;
    }
  }

 private:
  mutable Mutex mutex_;
  std::vector<std::string> addresses_ ABSL_GUARDED_BY(mutex_);
  std::atomic<int> size_ = 0;
  std::array<std::atomic<int>, kRedisSlots> owners_;
};

}  // namespace sparch
