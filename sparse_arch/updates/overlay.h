#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "sparse_arch/updates/update.h"

namespace sparch {

// The combined effect of several updates, for tools that read a model's rows from its files.
struct Overlay {
  // The latest values of some rows.
  template <typename T>
  class Rows {
   public:
    bool empty() const { return offsets_.empty(); }

    // Returns an empty span if the row has not changed.
    std::span<const T> Find(int64_t row) const {
      const auto entry = offsets_.find(row);
      if (entry == offsets_.end()) return {};
      return std::span(values_).subspan(entry->second, width_);
    }

    void Add(std::span<const int64_t> rows, std::span<const T> values) {
      if (values.empty()) return;
      width_ = values.size() / rows.size();
      for (size_t i = 0; i < rows.size(); ++i) {
        const auto [entry, is_new] = offsets_.try_emplace(rows[i], values_.size());
        if (is_new) values_.resize(values_.size() + width_);
        std::ranges::copy(values.subspan(i * width_, width_), &values_[entry->second]);
      }
    }

   private:
    absl::flat_hash_map<int64_t, size_t> offsets_;
    std::vector<T> values_;
    size_t width_ = 0;
  };

  struct Table {
    Rows<std::byte> weights;
    Rows<float> state;
    absl::flat_hash_map<int64_t, std::optional<int64_t>> ids;  // An evicted id has no row.
  };

  explicit Overlay(size_t table_count) : tables(table_count) {}

  void Add(const Update& update) {
    for (const TableUpdate& change : update.tables) {
      Table& table = tables[change.table];
      table.weights.Add(change.rows, change.weights);
      table.state.Add(change.rows, change.state);
      for (const int64_t id : change.evict_ids) table.ids[id] = std::nullopt;
      for (size_t i = 0; i < change.admit_ids.size(); ++i)
        table.ids[change.admit_ids[i]] = change.admit_rows[i];
    }
    if (update.head != nullptr) head_bytes = update.head_bytes;
  }

  std::vector<Table> tables;
  std::optional<std::string> head_bytes;
};

}  // namespace sparch
