// A change to a model's mutable tables, as it is in memory. docs/updates.md has the file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace sparch {

struct Head;

struct TableUpdate {
  size_t table = 0;           // by its place in the schema
  std::vector<int64_t> rows;  // ascending, distinct and in range
  // For each row: its weights in the table's format, without padding; and its optimizer state,
  // unless there is none at all.
  std::vector<std::byte> weights;
  std::vector<float> state;
  // Of its id map. Evictions come first.
  std::vector<int64_t> evict_ids;
  std::vector<int64_t> admit_ids;
  std::vector<int64_t> admit_rows;
};

// Whether one is valid depends only on the base model, never on earlier updates. So what a
// publisher has checked, every replica can apply.
struct Update {
  size_t rows() const {
    size_t count = 0;
    for (const TableUpdate& table : tables) count += table.rows.size();
    return count;
  }

  std::vector<TableUpdate> tables;
  // Both or neither.
  std::string head_bytes;
  std::shared_ptr<const Head> head;
};

}  // namespace sparch
