#include "sparse_arch/pipeline/gather.h"

#include <algorithm>
#include <bit>

#include "absl/hash/hash.h"
#include "sparse_arch/pipeline/stages.h"

namespace sparch {
namespace {

// Numbers keys in the order of their first appearance.
class DistinctKeys {
 public:
  DistinctKeys(size_t max_keys, Arena& arena)
      : keys_(arena.Allocate<int64_t>(max_keys)),
        slots_(arena.Allocate<int32_t>(std::bit_ceil(max_keys + max_keys / 2 + 1))) {
    std::ranges::fill(slots_, -1);
  }

  int32_t Add(int64_t key) {
    const size_t mask = slots_.size() - 1;
    // The hash is seeded, so a request cannot choose ids that collide.
    size_t slot = absl::Hash<int64_t>()(key) & mask;
    for (; slots_[slot] >= 0; slot = (slot + 1) & mask) {
      if (keys_[slots_[slot]] == key) return slots_[slot];
    }
    keys_[size_] = key;
    return slots_[slot] = size_++;
  }

  std::span<const int64_t> keys() const { return keys_.first(size_); }

 private:
  std::span<int64_t> keys_;
  std::span<int32_t> slots_;
  int32_t size_ = 0;
};

}  // namespace

void Gather::Reset(const Model& model, uint32_t table) {
  model_ = &model;
  table_ = table;
  uses_.clear();
  starts_.clear();
  keys_ = fallback_rows_ = {};
  found_ = nullptr;
}

void Gather::Add(const Lookup& lookup, const Bags& bags, uint64_t default_ids) {
  uses_.push_back({&lookup, &bags, default_ids});
}

absl::Status Gather::FindKeys(RequestState& state) {
  if (uses_.empty()) return absl::OkStatus();
  Arena& arena = state.arena;
  size_t total = 0;
  for (const Use& use : uses_) total += use.bags->num_ids;
  if (total >= kMaxIds)
    return Invalid("table ", Quote(info().name), " gets over the limit of ", kMaxIds, " ids");

  const bool by_id = info().keyed_by_id;
  DistinctKeys distinct(by_id ? total : std::min<size_t>(total, info().rows), arena);
  for (Use& use : uses_) {
    const Bags bags = *use.bags;
    use.positions = arena.Allocate<int32_t>(bags.num_ids);
    for (uint32_t i = 0; i < bags.num_ids; ++i) {
      if (!state.KeepGoing()) return state.context.Check();
      const int64_t id = IdAt(bags, i);
      use.positions[i] = id == kSkippedId && !by_id ? int32_t{kSkippedId} : distinct.Add(id);
    }
  }
  keys_ = distinct.keys();

  size_t rows = keys_.size();
  if (by_id) {
    found_ = arena.Allocate<bool>(shards().size() * keys_.size()).data();
    rows += info().out_of_range == OutOfRange::kModulo && !info().unknown_row ? keys_.size() : 1;
  }
  starts_ = {0};
  for (const Shard& shard : shards()) {
    const size_t bytes = rows * RowBytes(info().format, shard.columns.size()) + kTableSlack;
    starts_.push_back(starts_.back() +
                      (shard.store != nullptr ? OutputAllocator::Aligned(bytes) : 0));
  }
  return absl::OkStatus();
}

void Gather::Fetch(RequestState& state, std::byte* scratch) {
  scratch_ = scratch;
  FetchInto(state, keys_, 0, found_);
}

void Gather::FetchFallbacks(RequestState& state) {
  FetchInto(state, fallback_rows_, keys_.size(), nullptr);
}

void Gather::FetchInto(RequestState& state, std::span<const int64_t> keys, size_t first_row,
                       bool* found) const {
  for (size_t s = 0; !keys.empty() && s < shards().size(); ++s) {
    if (shards()[s].store == nullptr) continue;
    const RowPart part = RowPart::Of(info(), shards()[s].columns);
    shards()[s].store->Fetch({keys, part, scratch_ + starts_[s] + first_row * part.size(),
                              found != nullptr ? found + s * keys.size() : nullptr},
                             state.context, state.pending.Add());
  }
}

absl::Status Gather::ReplaceMissing(RequestState& state) {
  if (found_ == nullptr) return absl::OkStatus();
  const std::span found(found_, keys_.size());
  for (size_t s = 1; s < shards().size(); ++s) {
    if (!std::ranges::equal(found, std::span(found_ + s * found.size(), found.size())))
      return absl::DataLossError(
          Cat("the stores of table ", Quote(info().name), " have different ids"));
  }
  const auto missing = static_cast<size_t>(std::ranges::count(found, false));
  if (missing == 0) return absl::OkStatus();

  DistinctKeys fallback_rows(missing, state.arena);
  const std::span<int32_t> replacements = state.arena.Allocate<int32_t>(keys_.size());
  const auto count = static_cast<int32_t>(keys_.size());
  for (int32_t k = 0; k < count; ++k) {
    if (!state.KeepGoing()) return state.context.Check();
    replacements[k] = k;
    if (found[k]) continue;
    const int64_t row = FallbackRow(keys_[k], info());
    replacements[k] = row == kSkippedId ? int32_t{kSkippedId} : count + fallback_rows.Add(row);
  }
  fallback_rows_ = fallback_rows.keys();
  for (const Use& use : uses_) {
    if (auto status = Replace(use, replacements, state); !status.ok()) return status;
    if (!state.KeepGoing(use.positions.size())) return state.context.Check();
  }
  return absl::OkStatus();
}

absl::Status Gather::Replace(const Use& use, std::span<const int32_t> replacements,
                             const RequestState& state) const {
  absl::Status status;
  uint64_t out_of_range = 0;
  bool lacks_default = false;
  for (uint32_t bag = 0; bag < use.bags->num_bags; ++bag) {
    for (uint32_t i = BagStart(*use.bags, bag); i < BagStart(*use.bags, bag + 1); ++i) {
      const int32_t key = use.positions[i];
      if (found_[key]) continue;
      ++out_of_range;
      if (status.ok()) status = state.CheckOutOfRangeId(*use.lookup, keys_[key], bag);
      lacks_default |= keys_[key] == use.lookup->default_id;
      use.positions[i] = replacements[key];
    }
  }
  uint64_t& counted = state.result->stats.features[use.lookup->feature].out_of_range;
  counted = std::max(counted, out_of_range - (lacks_default ? use.default_ids : 0));
  return status;
}

TableView Gather::ScratchTable(size_t shard) const {
  const uint32_t dim = shards()[shard].columns.size();
  const size_t rows = keys_.size() + fallback_rows_.size();
  return {
      scratch_ + starts_[shard], RowBytes(info().format, dim), dim, info().format, rows > 0, rows};
}

Bags Gather::ScratchBags(const Bags& bags) const {
  Bags rewritten = bags;
  rewritten.ids = std::ranges::lower_bound(uses_, &bags, {}, &Use::bags)->positions.data();
  rewritten.id_type = DataType::kInt32;
  return rewritten;
}

absl::Status FetchRows(RequestState& state) {
  size_t bytes = 0;
  for (Gather& gather : state.gathers) {
    if (auto status = gather.FindKeys(state); !status.ok()) return status;
    bytes += gather.bytes();
  }
  if (bytes == 0) return absl::OkStatus();
  if (bytes > state.limits().max_gathered_bytes) {
    return Invalid("the request's distinct rows on SSD and in Redis take ",
                   OverLimit(bytes, state.limits().max_gathered_bytes));
  }
  // The memory comes from an allocator, so that its cap holds for all waiting requests together.
  OutputAllocator* shared = state.model.options.gather_memory.get();
  absl::StatusOr<Lease> lease = (shared != nullptr ? shared : state.allocator)->Allocate(bytes);
  if (!lease.ok()) return At(lease.status(), "gathering rows from SSD or Redis");
  state.gathered_rows = *std::move(lease);

  std::byte* scratch = state.gathered_rows.bytes().data();
  for (Gather& gather : state.gathers) {
    gather.Fetch(state, scratch);
    scratch += gather.bytes();
  }
  return absl::OkStatus();
}

absl::Status FetchFallbackRows(RequestState& state) {
  for (Gather& gather : state.gathers) {
    if (auto status = gather.ReplaceMissing(state); !status.ok()) return status;
  }
  for (Gather& gather : state.gathers) gather.FetchFallbacks(state);
  return absl::OkStatus();
}

}  // namespace sparch
