#include "sparse_arch/batch/resolve.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/cpu/scan.h"

namespace sparch {
namespace {

bool HasEmptyBag(const Bags& bags) {
  if (bags.offsets == nullptr) return false;
  const std::span offsets(bags.offsets, bags.num_bags + 1);
  return std::ranges::adjacent_find(offsets) != offsets.end();
}

// For an id outside the table.
int64_t StandIn(int64_t id, const TableInfo& table) {
  if (table.out_of_range == OutOfRange::kModulo) return Remainder(id, table.rows);
  return table.out_of_range == OutOfRange::kRowZero && id != -1 ? 0 : kSkippedId;
}

struct Strays {
  uint64_t count = 0;
  int64_t first_id = 0;
  uint32_t first_bag = 0;
};

Bags Rewrite(const Bags& bags, const Lookup& lookup, const TableInfo& table, Arena& arena,
             Strays& strays) {
  const size_t room = size_t{bags.num_ids} + (lookup.default_row ? bags.num_bags : 0);
  const std::span<int64_t> rows = arena.Allocate<int64_t>(room);
  const std::span<uint32_t> offsets = arena.Allocate<uint32_t>(bags.num_bags + 1);
  float* weights = bags.weights != nullptr ? arena.Allocate<float>(room).data() : nullptr;
  uint32_t count = 0;
  offsets[0] = 0;
  for (uint32_t bag = 0; bag < bags.num_bags; ++bag) {
    for (uint32_t i = BagStart(bags, bag), end = BagStart(bags, bag + 1); i < end; ++i) {
      int64_t id = IdAt(bags, i);
      if (id == lookup.padding_id) continue;
      if (id < 0 || id >= table.rows) {
        if (strays.count++ == 0) strays = {1, id, bag};
        id = StandIn(id, table);
      }
      if (weights != nullptr) weights[count] = bags.weights[i];
      rows[count++] = id;
    }
    if (lookup.default_row && count == offsets[bag]) {
      if (weights != nullptr) weights[count] = 1;
      rows[count++] = *lookup.default_row;
    }
    offsets[bag + 1] = count;
  }
  return {rows.data(), offsets.data(), weights, bags.num_bags, count, DataType::kInt64};
}

}  // namespace

absl::Status Resolve(const Schema& schema, const Lookup& lookup, Arena& arena, Bags& bags,
                     uint64_t& out_of_range) {
  const TableInfo& table = schema.tables[lookup.table];
  out_of_range = 0;
  if (cpu::AllInRange(bags, table.rows) &&
      !(lookup.padding_id && cpu::Contains(bags, *lookup.padding_id)) &&
      !(lookup.default_row && HasEmptyBag(bags))) {
    return absl::OkStatus();
  }
  Strays strays;
  bags = Rewrite(bags, lookup, table, arena, strays);
  out_of_range = strays.count;
  if (strays.count > 0 && table.out_of_range == OutOfRange::kReject) {
    return Invalid("feature ", Quote(schema.features[lookup.feature].name), ": id ",
                   strays.first_id, " in bag ", strays.first_bag, " is outside table ",
                   Quote(table.name), ", which has ", table.rows, " rows");
  }
  return absl::OkStatus();
}

}  // namespace sparch
