#include "sparse_arch/pipeline/gather.h"

#include <algorithm>
#include <bit>

#include "absl/hash/hash.h"
#include "base/status.h"
#include "sparse_arch/pipeline/resolve.h"

namespace sparch {
namespace {

// Numbers keys in the order of their first appearance.
class Distinct {
 public:
  Distinct(size_t most, Arena& arena)
      : keys_(arena.Allocate<int64_t>(most)),
        slots_(arena.Allocate<int32_t>(std::bit_ceil(most + most / 2 + 1))) {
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

void Gather::Clear() {
  uses_.clear();
  starts_.clear();
  keys_ = stand_ins_ = {};
  found_ = nullptr;
}

void Gather::Add(const Lookup& lookup, const Bags& bags, uint64_t defaults) {
  uses_.push_back({&lookup, &bags, defaults});
}

absl::Status Gather::FindKeys(const Model& model, uint32_t table, Arena& arena) {
  if (uses_.empty()) return absl::OkStatus();
  model_ = &model;
  table_ = table;
  size_t total = 0;
  for (const Use& use : uses_) total += use.bags->num_ids;
  if (total >= kMaxIds)
    return Invalid("table ", Quote(info().name), " gets over the limit of ", kMaxIds, " ids");

  const bool by_id = info().keyed_by_id;
  Distinct distinct(by_id ? total : std::min<size_t>(total, info().rows), arena);
  for (Use& use : uses_) {
    const Bags bags = *use.bags;
    use.positions = arena.Allocate<int32_t>(bags.num_ids);
    for (uint32_t i = 0; i < bags.num_ids; ++i) {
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

void Gather::Fetch(std::byte* scratch, const Context& context, Brancher branch) {
  scratch_ = scratch;
  FetchInto(keys_, 0, found_, context, branch);
}

void Gather::FetchStandIns(const Context& context, Brancher branch) {
  FetchInto(stand_ins_, keys_.size(), nullptr, context, branch);
}

void Gather::FetchInto(std::span<const int64_t> keys, size_t first_row, bool* found,
                       const Context& context, Brancher branch) const {
  for (size_t s = 0; !keys.empty() && s < shards().size(); ++s) {
    if (shards()[s].store == nullptr) continue;
    const RowPart part = RowPart::Of(info(), shards()[s].columns);
    shards()[s].store->Fetch({keys, part, scratch_ + starts_[s] + first_row * part.size(),
                              found != nullptr ? found + s * keys.size() : nullptr},
                             context, branch());
  }
}

absl::Status Gather::ReplaceMissing(Arena& arena, Stats& stats) {
  if (found_ == nullptr) return absl::OkStatus();
  const std::span found(found_, keys_.size());
  for (size_t s = 1; s < shards().size(); ++s) {
    if (!std::ranges::equal(found, std::span(found_ + s * found.size(), found.size())))
      return absl::DataLossError(
          Cat("the stores of table ", Quote(info().name), " have different ids"));
  }
  const auto missing = static_cast<size_t>(std::ranges::count(found, false));
  if (missing == 0) return absl::OkStatus();

  Distinct stand_ins(missing, arena);
  const std::span<int32_t> replacements = arena.Allocate<int32_t>(keys_.size());
  const auto count = static_cast<int32_t>(keys_.size());
  for (int32_t k = 0; k < count; ++k) {
    replacements[k] = k;
    if (found[k]) continue;
    const int64_t row = FallbackRow(keys_[k], info());
    replacements[k] = row == kSkippedId ? int32_t{kSkippedId} : count + stand_ins.Add(row);
  }
  stand_ins_ = stand_ins.keys();
  for (const Use& use : uses_) {
    if (auto status = Replace(use, replacements, stats); !status.ok()) return status;
  }
  return absl::OkStatus();
}

absl::Status Gather::Replace(const Use& use, std::span<const int32_t> replacements,
                             Stats& stats) const {
  absl::Status status;
  uint64_t strays = 0;
  bool lacks_default = false;
  for (uint32_t bag = 0; bag < use.bags->num_bags; ++bag) {
    for (uint32_t i = BagStart(*use.bags, bag); i < BagStart(*use.bags, bag + 1); ++i) {
      const int32_t key = use.positions[i];
      if (found_[key]) continue;
      if (strays++ == 0) status = CheckStray(model_->schema, *use.lookup, keys_[key], bag);
      lacks_default |= keys_[key] == use.lookup->default_id;
      use.positions[i] = replacements[key];
    }
  }
  uint64_t& counted = stats.features[use.lookup->feature].out_of_range;
  counted = std::max(counted, strays - (lacks_default ? use.defaults : 0));
  return status;
}

TableView Gather::View(size_t shard) const {
  const uint32_t dim = shards()[shard].columns.size();
  const size_t rows = keys_.size() + stand_ins_.size();
  return {
      scratch_ + starts_[shard], RowBytes(info().format, dim), dim, info().format, rows > 0, rows};
}

Bags Gather::Rewritten(const Bags& bags) const {
  Bags rewritten = bags;
  rewritten.ids = std::ranges::lower_bound(uses_, &bags, {}, &Use::bags)->positions.data();
  rewritten.id_type = DataType::kInt32;
  return rewritten;
}

}  // namespace sparch
