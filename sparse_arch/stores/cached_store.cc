#include "sparse_arch/stores/cached_store.h"

#include <algorithm>
#include <atomic>
#include <optional>

#include "sparse_arch/stores/row_cache.h"
#include "sparse_arch/stores/start_fetch.h"

namespace sparch {
namespace {

// The cache is searched for rows of about this many bytes between checkpoints.
constexpr size_t kBytesPerSearch = size_t{2} << 20;
constexpr size_t kMaxKeysPerSearch = 8192;
// A store's thread offers the rows to the cache, so one fetch offers only this many searches'
// worth.
constexpr size_t kMaxOfferedSearches = 8;

// The part of a fetch that the cache could not answer.
struct Misses {
  explicit Misses(const std::shared_ptr<MemoryLimit>& limit) : memory(limit, MemoryUse::kStores) {}

  absl::Status Reserve(size_t count) {
    absl::Status status = memory.Resize(count * (sizeof(int64_t) + sizeof(uint32_t)));
    if (!status.ok()) return status;
    keys.reserve(count);
    slots.reserve(count);
    return status;
  }

  Reservation memory;
  std::vector<int64_t> keys;
  std::vector<uint32_t> slots;
  RowFetch fetch;
  Done done;
};

class CachedStore final : public RowStore {
 public:
  CachedStore(std::shared_ptr<RowStore> store, RowPart part, Memory memory, size_t bytes,
              std::shared_ptr<MemoryLimit> limit)
      : store_(std::move(store)), part_(part), limit_(std::move(limit)) {
    if (bytes > 0) cache_.emplace(std::move(memory), bytes, part.size());
  }

  void Fetch(const RowFetch& fetch, const Context& context, Done done) override {
    if (!cache_ || fetch.part != part_) {
      misses_ += fetch.keys.size();
      return store_->Fetch(fetch, context, std::move(done));
    }
    StartOrFinish(done, [&] {
      std::unique_ptr<Misses> misses;
      absl::Status status = Search(fetch, context, misses);
      if (!status.ok() || misses == nullptr) return status;
      misses->fetch = {misses->keys, part_, fetch.out, fetch.found, misses->slots.data()};
      misses->done = std::exchange(done, nullptr);
      FetchMisses(std::move(misses), context);
      return status;
    });
  }

  Counts counts() const override { return {hits_, misses_}; }

 private:
  // Copies out the cached rows. `misses` stays null if there are no others.
  absl::Status Search(const RowFetch& fetch, const Context& context,
                      std::unique_ptr<Misses>& misses) {
    const size_t count = fetch.keys.size();
    std::vector<uint32_t> positions;
    absl::Status status;
    for (size_t begin = 0; begin < count && status.ok(); begin += keys_per_search_) {
      const size_t end = std::min(count, begin + keys_per_search_);
      positions.clear();
      cache_->Find(fetch.Part(begin, end), positions);
      hits_ += end - begin - positions.size();
      misses_ += positions.size();
      if (!positions.empty() && misses == nullptr) {
        misses = std::make_unique<Misses>(limit_);
        if (status = misses->Reserve(positions.size() + count - end); !status.ok()) break;
      }
      for (const uint32_t position : positions) {
        misses->keys.push_back(fetch.keys[begin + position]);
        misses->slots.push_back(static_cast<uint32_t>(fetch.Slot(begin + position)));
      }
      if (end < count) status = context.Checkpoint();
    }
    return status;
  }

  // The callback captures only two pointers, so this allocates nothing.
  void FetchMisses(std::unique_ptr<Misses> misses, const Context& context) {
    Misses* pending = misses.release();
    store_->Fetch(pending->fetch, context, [this, pending](absl::Status status) {
      const size_t offered = std::min(pending->keys.size(), kMaxOfferedSearches * keys_per_search_);
      if (status.ok()) cache_->Offer(pending->fetch.Part(0, offered));
      const Done done = std::move(pending->done);
      delete pending;
      done(std::move(status));
    });
  }

  const std::shared_ptr<RowStore> store_;
  const RowPart part_;
  const size_t keys_per_search_ =
      std::clamp<size_t>(kBytesPerSearch / part_.size(), 1, kMaxKeysPerSearch);
  const std::shared_ptr<MemoryLimit> limit_;
  std::optional<RowCache> cache_;
  std::atomic<uint64_t> hits_ = 0;
  std::atomic<uint64_t> misses_ = 0;
};

}  // namespace

absl::StatusOr<std::shared_ptr<RowStore>> WithCache(std::shared_ptr<RowStore> store, RowPart part,
                                                    size_t bytes,
                                                    std::shared_ptr<MemoryLimit> limit) {
  bytes = RowCache::Bytes(bytes, part.size());
  absl::StatusOr<Memory> memory = bytes > 0 ? AllocatePages(bytes) : Memory();
  if (!memory.ok()) return memory.status();
  return std::make_shared<CachedStore>(std::move(store), part, *std::move(memory), bytes,
                                       std::move(limit));
}

}  // namespace sparch
