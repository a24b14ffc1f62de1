#include "sparse_arch/stores/row_cache.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <mutex>
#include <thread>

#include "kernels/cpu/prefetch.h"

namespace sparch {
namespace {

constexpr int kWays = 8;
constexpr uint8_t kMaxUses = 15;
// The number of keys between one stage of prefetching and the next.
constexpr size_t kPrefetchDistance = 32;

uint64_t Hash(int64_t key) {
  uint64_t hash = static_cast<uint64_t>(key) * 0x9E3779B97F4A7C15;
  hash = (hash ^ (hash >> 32)) * 0xD6E8FEB86659FD93;
  return hash ^ (hash >> 32);
}

// This is held only while one row is copied. Its holder may have a low priority and lose its core,
// so nobody waits long for it: the cache then misses.
class SpinLock {
 public:
  bool try_lock() {
    for (int tries = 0; tries < 16; ++tries) {
      if (!held_.exchange(true, std::memory_order_acquire)) return true;
      std::this_thread::yield();
    }
    return false;
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

}  // namespace

struct alignas(64) RowCache::Set {
  // Returns a bit mask of the ways that have this key. Without the lock it is only a hint.
  unsigned Match(int64_t key) const {
    unsigned ways = 0;
#pragma GCC unroll 8
    for (int way = 0; way < kWays; ++way)
      ways |= static_cast<unsigned>(keys[way].load(std::memory_order_relaxed) == key) << way;
    return ways;
  }

  unsigned Lookup(int64_t key, bool is_id) const {
    return Match(key) & ((1U << size) - 1) & (is_id ? ids : ~unsigned{ids});
  }

  // Returns the way in which to store a new key, or -1 if the key is not admitted.
  int Admit(uint32_t hash) {
    if (size < kWays) return size++;
    auto* ghost = std::ranges::find(ghosts, hash);
    if (ghost == ghosts.end()) {
      ghosts[next_ghost++ % kWays] = hash;
      return -1;
    }
    const auto* coldest = std::ranges::min_element(uses);
    if (*coldest > 0) {
      for (uint8_t& count : uses) --count;
      return -1;
    }
    *ghost = 0;
    return static_cast<int>(coldest - uses.begin());
  }

  std::array<std::atomic<int64_t>, kWays> keys{};
  std::array<uint32_t, kWays> ghosts{};  // The hashes of keys that were recently not admitted.
  std::array<uint8_t, kWays> uses{};
  // These two have a bit per way, which is set if the key is a raw id, and if the store lacks it.
  uint8_t ids = 0;
  uint8_t absent = 0;
  uint8_t size = 0;
  uint8_t next_ghost = 0;
  SpinLock lock;
};

size_t RowCache::BytesFor(size_t rows, size_t row_bytes) {
  return (rows + kWays - 1) / kWays * (sizeof(Set) + kWays * row_bytes);
}

size_t RowCache::Bytes(size_t max_bytes, size_t row_bytes) {
  return max_bytes - max_bytes % BytesFor(1, row_bytes);
}

RowCache::RowCache(Memory memory, size_t bytes, size_t row_bytes)
    : memory_(std::move(memory)),
      row_bytes_(row_bytes),
      num_sets_(bytes / BytesFor(1, row_bytes)),
      sets_(reinterpret_cast<Set*>(memory_.get())) {
  // Touch every page now, so that the process does not grow under traffic.
  std::memset(memory_.get(), 0, bytes);
  std::uninitialized_default_construct_n(sets_, num_sets_);
}

size_t RowCache::SetOf(uint64_t hash) const {
  return static_cast<size_t>(static_cast<__uint128_t>(hash) * num_sets_ >> 64);
}

std::byte* RowCache::Row(size_t set, int way) const {
  return memory_.get() + num_sets_ * sizeof(Set) + (set * kWays + way) * row_bytes_;
}

void RowCache::Find(const RowFetch& fetch, std::vector<uint32_t>& misses) {
  const size_t count = fetch.keys.size();
  const bool by_id = fetch.found != nullptr;
  // The loop has three overlapping stages: prefetch the set, prefetch the row, and copy the row.
  std::array<size_t, 4 * kPrefetchDistance> sets{};
  for (size_t ahead = 0; ahead < count + 2 * kPrefetchDistance; ++ahead) {
    if (ahead < count) {
      const size_t index = sets[ahead % sets.size()] = SetOf(Hash(fetch.keys[ahead]));
      __builtin_prefetch(&sets_[index].keys);
      __builtin_prefetch(&sets_[index].lock, 1);
    }
    if (const size_t i = ahead - kPrefetchDistance; i < count) {
      const size_t index = sets[i % sets.size()];
      if (const unsigned ways = sets_[index].Match(fetch.keys[i]); ways != 0) {
        const std::byte* row = Row(index, std::countr_zero(ways));
        cpu::Prefetch<cpu::Fetch::kNear>(reinterpret_cast<uintptr_t>(row),
                                         std::min<size_t>(row_bytes_, 512));
      }
    }
    const size_t i = ahead - 2 * kPrefetchDistance;
    if (i >= count) continue;
    const size_t index = sets[i % sets.size()];
    Set& set = sets_[index];
    const std::unique_lock lock(set.lock, std::try_to_lock);
    const unsigned ways = lock ? set.Lookup(fetch.keys[i], by_id) : 0;
    if (ways == 0) {
      misses.push_back(static_cast<uint32_t>(i));
      continue;
    }
    const int way = std::countr_zero(ways);
    set.uses[way] = std::min<uint8_t>(set.uses[way] + 1, kMaxUses);
    std::memcpy(fetch.Out(i), Row(index, way), row_bytes_);
    if (by_id) fetch.found[fetch.Slot(i)] = (set.absent & ways) == 0;
  }
}

void RowCache::Offer(const RowFetch& fetch) {
  const bool by_id = fetch.found != nullptr;
  for (size_t i = 0; i < fetch.keys.size(); ++i) {
    const uint64_t hash = Hash(fetch.keys[i]);
    const size_t index = SetOf(hash);
    Set& set = sets_[index];
    const std::unique_lock lock(set.lock, std::try_to_lock);
    if (!lock || set.Lookup(fetch.keys[i], by_id) != 0) continue;
    const int way = set.Admit(static_cast<uint32_t>(hash) | 1);
    if (way < 0) continue;
    const bool absent = by_id && !fetch.found[fetch.Slot(i)];
    const auto assign = [way](uint8_t& bits, bool on) {
      bits = static_cast<uint8_t>((bits & ~(1U << way)) | static_cast<unsigned>(on) << way);
    };
    set.keys[way].store(fetch.keys[i], std::memory_order_relaxed);
    set.uses[way] = 1;
    assign(set.ids, by_id);
    assign(set.absent, absent);
    if (!absent) std::memcpy(Row(index, way), fetch.Out(i), row_bytes_);
  }
}

}  // namespace sparch
