// The gather stage: turns a table that lives elsewhere into a scratch table, so that the same
// kernel can pool it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "sparch/result.h"
#include "sparse_arch/memory/arena.h"
#include "sparse_arch/model/model.h"

namespace sparch {

// One table's part in one batch. Call its methods in this order. With nothing added, they do
// nothing.
class Gather {
 public:
  // Gives the `done` for one more fetch.
  using Brancher = absl::FunctionRef<Done()>;

  void Clear();
  // `bags` is resolved, has `defaults` default ids, and stays where it is.
  void Add(const Lookup& lookup, const Bags& bags, uint64_t defaults);

  // Finds the distinct ids of all that was added.
  absl::Status FindKeys(const Model& model, uint32_t table, Arena& arena);
  // Of scratch memory: a multiple of 64.
  size_t bytes() const { return starts_.empty() ? 0 : starts_.back(); }
  void Fetch(std::byte* scratch, const Context& context, Brancher branch);

  // If the store is keyed by id: applies the table's rule to the ids that it lacks, and counts
  // them.
  absl::Status ReplaceMissing(Arena& arena, Stats& stats);
  void FetchStandIns(const Context& context, Brancher branch);

  // What a kernel takes for a shard that is in a store, and for some bags that were added.
  TableView View(size_t shard) const;
  Bags Rewritten(const Bags& bags) const;

 private:
  struct Use {
    const Lookup* lookup;
    const Bags* bags;
    uint64_t defaults;
    std::span<int32_t> positions;  // in the scratch table, for each id
  };

  const TableInfo& info() const { return model_->schema.tables[table_]; }
  const std::vector<Shard>& shards() const { return model_->tables[table_].shards; }
  void FetchInto(std::span<const int64_t> keys, size_t first_row, bool* found,
                 const Context& context, Brancher branch) const;
  absl::Status Replace(const Use& use, std::span<const int32_t> replacements, Stats& stats) const;

  const Model* model_ = nullptr;
  uint32_t table_ = 0;
  std::vector<Use> uses_;  // in the order of their bags' addresses
  // A scratch table has the rows of the first, then of the second.
  std::span<const int64_t> keys_;
  std::span<const int64_t> stand_ins_;
  bool* found_ = nullptr;  // for each shard and key, if the keys are raw ids
  std::byte* scratch_ = nullptr;
  std::vector<size_t> starts_;  // of each shard's scratch table, and their end
};

}  // namespace sparch
