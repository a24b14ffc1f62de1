#include "sparse_arch/pipeline/resolve.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/cpu/scan.h"

namespace sparch {
namespace {

template <typename Test>
bool AnyLength(const Bags& bags, const Test& test) {
  for (uint32_t bag = 0; bag < bags.num_bags; ++bag) {
    if (test(BagLength(bags, bag))) return true;
  }
  return false;
}

class Resolver {
 public:
  Resolver(const Model& model, uint32_t index)
      : schema_(model.schema),
        lookup_(model.schema.lookups[index]),
        table_(model.schema.tables[lookup_.table]),
        feature_(model.schema.features[lookup_.feature].name),
        id_map_(model.tables[lookup_.table].id_map.get()),
        position_weights_(model.lookups[index].position_weights),
        default_row_(model.lookups[index].default_row) {}

  bool ChangesIds(const Bags& bags) const {
    return id_map_ != nullptr || (!table_.keyed_by_id && !cpu::AllInRange(bags, table_.rows)) ||
           (lookup_.padding_id && cpu::Contains(bags, *lookup_.padding_id)) ||
           (lookup_.default_id && AnyLength(bags, [](uint32_t length) { return length == 0; })) ||
           (lookup_.max_length > 0 &&
            AnyLength(bags, [this](uint32_t length) { return length > lookup_.max_length; }));
  }

  Bags Rewrite(const Bags& bags, Arena& arena) {
    const size_t room = size_t{bags.num_ids} + (lookup_.default_id ? bags.num_bags : 0);
    const std::span<int64_t> rows = arena.Allocate<int64_t>(room);
    const std::span<uint32_t> offsets = arena.Allocate<uint32_t>(bags.num_bags + 1);
    float* weights = bags.weights != nullptr ? arena.Allocate<float>(room).data() : nullptr;
    uint32_t count = 0;
    offsets[0] = 0;
    for (uint32_t bag = 0; bag < bags.num_bags; ++bag) {
      const auto [begin, end] = Kept(bags, bag);
      for (uint32_t i = begin; i < end; ++i) {
        if (id_map_ != nullptr && i + kMapLookahead < bags.num_ids)
          id_map_->Prefetch(IdAt(bags, i + kMapLookahead));
        const int64_t id = IdAt(bags, i);
        if (id == lookup_.padding_id) continue;
        if (weights != nullptr) weights[count] = bags.weights[i];
        rows[count++] = RowOf(id, bag);
      }
      if (lookup_.default_id && count == offsets[bag]) {
        if (weights != nullptr) weights[count] = 1;
        rows[count++] = default_row_;
        ++counts_.defaults;
      }
      offsets[bag + 1] = count;
    }
    return {rows.data(), offsets.data(), weights, bags.num_bags, count, DataType::kInt64};
  }

  const ResolveCounts& counts() const { return counts_; }

  absl::Status CheckStrays() const {
    if (counts_.out_of_range == 0) return absl::OkStatus();
    return CheckStray(schema_, lookup_, first_stray_, first_stray_bag_);
  }

  absl::Status WeighPositions(Bags& bags, Arena& arena) const {
    if (position_weights_.empty()) return absl::OkStatus();
    float* weights = arena.Allocate<float>(bags.num_ids).data();
    bags.weights = weights;
    for (uint32_t bag = 0; bag < bags.num_bags; ++bag) {
      const uint32_t length = BagLength(bags, bag);
      if (length > position_weights_.size()) {
        return Invalid("feature ", Quote(feature_), ": bag ", bag, " has ", length,
                       " ids, but there are ", position_weights_.size(),
                       " position weights, and no max_length cuts it to that");
      }
      weights = std::copy_n(position_weights_.begin(), length, weights);
    }
    return absl::OkStatus();
  }

 private:
  static constexpr uint32_t kMapLookahead = 16;

  // The positions that max_length keeps. Padding does not count towards it.
  std::pair<uint32_t, uint32_t> Kept(const Bags& bags, uint32_t bag) const {
    const uint32_t begin = BagStart(bags, bag);
    const uint32_t end = BagStart(bags, bag + 1);
    if (lookup_.max_length == 0 || end - begin <= lookup_.max_length) return {begin, end};
    uint32_t span = 0;
    for (uint32_t kept = 0; kept < lookup_.max_length && span < end - begin; ++span) {
      if (IdAt(bags, lookup_.keep_last ? end - 1 - span : begin + span) != lookup_.padding_id)
        ++kept;
    }
    return lookup_.keep_last ? std::pair(end - span, end) : std::pair(begin, begin + span);
  }

  int64_t RowOf(int64_t id, uint32_t bag) {
    if (const std::optional<int64_t> row = FindRow(id, table_, id_map_)) return *row;
    if (counts_.out_of_range++ == 0) {
      first_stray_ = id;
      first_stray_bag_ = bag;
    }
    return FallbackRow(id, table_);
  }

  const Schema& schema_;
  const Lookup& lookup_;
  const TableInfo& table_;
  const std::string& feature_;
  const IdMap* id_map_;
  std::span<const float> position_weights_;
  int64_t default_row_;
  ResolveCounts counts_;
  int64_t first_stray_ = 0;
  uint32_t first_stray_bag_ = 0;
};

}  // namespace

absl::Status Resolve(const Model& model, uint32_t lookup, Arena& arena, Bags& bags,
                     ResolveCounts& counts) {
  Resolver resolver(model, lookup);
  if (resolver.ChangesIds(bags)) bags = resolver.Rewrite(bags, arena);
  counts = resolver.counts();
  if (auto status = resolver.CheckStrays(); !status.ok()) return status;
  return resolver.WeighPositions(bags, arena);
}

absl::Status CheckStray(const Schema& schema, const Lookup& lookup, int64_t id, uint32_t bag) {
  const TableInfo& table = schema.tables[lookup.table];
  if (table.out_of_range != OutOfRange::kReject || table.unknown_row) return absl::OkStatus();
  return Invalid(
      "feature ", Quote(schema.features[lookup.feature].name), ": id ", id, " in bag ", bag,
      table.has_id_map
          ? Cat(" is not in the id map of table ", Quote(table.name))
          : Cat(" is outside table ", Quote(table.name), ", which has ", table.rows, " rows"));
}

Bags SequenceAsBags(const Bags& sequence, uint32_t padded_length, Arena& arena) {
  if (padded_length == 0)
    return {sequence.ids, nullptr, nullptr, sequence.num_ids, sequence.num_ids, sequence.id_type};
  const uint32_t count = sequence.num_bags * padded_length;
  const std::span<int64_t> rows = arena.Allocate<int64_t>(count);
  std::ranges::fill(rows, kSkippedId);
  for (uint32_t bag = 0; bag < sequence.num_bags; ++bag) {
    for (uint32_t i = 0; i < BagLength(sequence, bag); ++i) {
      rows[bag * padded_length + i] = IdAt(sequence, BagStart(sequence, bag) + i);
    }
  }
  return {rows.data(), nullptr, nullptr, count, count, DataType::kInt64};
}

}  // namespace sparch
