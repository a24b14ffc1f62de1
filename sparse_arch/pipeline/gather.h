// The gather stage. It copies the rows that a request needs from a store into a scratch table, so
// that the ordinary kernel can pool them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "sparch/result.h"
#include "sparse_arch/model/model.h"

namespace sparch {

struct RequestState;

// Gathers one table's rows for one request. Call its methods in the order that they are declared.
// If no bags were added, they do nothing.
class Gather {
 public:
  void Reset(const Model& model, uint32_t table);
  // `bags` must be resolved, and must stay at its address. `default_ids` of its ids were put into
  // empty bags.
  void Add(const Lookup& lookup, const Bags& bags, uint64_t default_ids);

  // Finds the distinct ids of all bags, which are the keys to fetch.
  absl::Status FindKeys(RequestState& state);
  // Returns the size of the scratch tables, which is a multiple of 64.
  size_t bytes() const { return starts_.empty() ? 0 : starts_.back(); }
  void Fetch(RequestState& state, std::byte* scratch);

  // If the store is keyed by raw ids, this applies the table's out-of-range rule to those that it
  // lacks, and counts them.
  absl::Status ReplaceMissing(RequestState& state);
  void FetchFallbacks(RequestState& state);

  // These two return what a kernel takes in place of a shard, and of bags that were added.
  TableView ScratchTable(size_t shard) const;
  Bags ScratchBags(const Bags& bags) const;

 private:
  struct Use {
    const Lookup* lookup;
    const Bags* bags;
    uint64_t default_ids;
    std::span<int32_t> positions;  // the row of each id in the scratch table
  };

  const TableInfo& info() const { return model_->schema.tables[table_]; }
  const std::vector<Shard>& shards() const { return model_->tables[table_].shards; }
  void FetchInto(RequestState& state, std::span<const int64_t> keys, size_t first_row,
                 bool* found) const;
  absl::Status Replace(const Use& use, std::span<const int32_t> replacements,
                       const RequestState& state) const;

  const Model* model_ = nullptr;
  uint32_t table_ = 0;
  std::vector<Use> uses_;  // in the order of their bags' addresses
  // A scratch table holds the rows of `keys_`, and then those of `fallback_rows_`.
  std::span<const int64_t> keys_;
  std::span<const int64_t> fallback_rows_;
  bool* found_ = nullptr;  // for raw ids, whether each shard's store has each key
  std::byte* scratch_ = nullptr;
  std::vector<size_t> starts_;  // the offset of each shard's scratch table, and then their end
};

}  // namespace sparch
