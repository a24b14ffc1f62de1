#include "sparse_arch/stores/cached_store.h"

#include <atomic>
#include <optional>

#include "sparse_arch/stores/row_cache.h"

namespace sparch {
namespace {

class CachedStore final : public RowStore {
 public:
  CachedStore(std::shared_ptr<RowStore> store, RowPart part, Memory memory, size_t bytes)
      : store_(std::move(store)), part_(part) {
    if (bytes > 0) cache_.emplace(std::move(memory), bytes, part.size());
  }

  void Fetch(const RowFetch& fetch, const Context& context, Done done) override {
    if (!cache_ || fetch.part != part_) {
      misses_ += fetch.keys.size();
      return store_->Fetch(fetch, context, std::move(done));
    }
    std::vector<uint32_t> positions;
    cache_->Find(fetch, positions);
    hits_ += fetch.keys.size() - positions.size();
    misses_ += positions.size();
    if (positions.empty()) return done(absl::OkStatus());

    struct Misses {
      std::vector<uint32_t> slots;
      std::vector<int64_t> keys;
      RowFetch fetch;
    };
    const auto misses = std::make_shared<Misses>(Misses{std::move(positions), {}, fetch});
    misses->keys.reserve(misses->slots.size());
    for (uint32_t& position : misses->slots) {
      misses->keys.push_back(fetch.keys[position]);
      position = static_cast<uint32_t>(fetch.Slot(position));
    }
    misses->fetch.keys = misses->keys;
    misses->fetch.slots = misses->slots.data();
    store_->Fetch(misses->fetch, context,
                  [this, misses, done = std::move(done)](absl::Status status) {
                    if (status.ok()) cache_->Offer(misses->fetch);
                    done(std::move(status));
                  });
  }

  Counts counts() const override { return {hits_, misses_}; }

 private:
  const std::shared_ptr<RowStore> store_;
  const RowPart part_;
  std::optional<RowCache> cache_;
  std::atomic<uint64_t> hits_ = 0;
  std::atomic<uint64_t> misses_ = 0;
};

}  // namespace

absl::StatusOr<std::shared_ptr<RowStore>> WithCache(std::shared_ptr<RowStore> store, RowPart part,
                                                    size_t bytes) {
  bytes = RowCache::Bytes(bytes, part.size());
  absl::StatusOr<Memory> memory = bytes > 0 ? AllocatePages(bytes) : Memory();
  if (!memory.ok()) return memory.status();
  return std::make_shared<CachedStore>(std::move(store), part, *std::move(memory), bytes);
}

}  // namespace sparch
