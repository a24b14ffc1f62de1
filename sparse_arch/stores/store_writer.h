#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"

namespace sparch {

// Stores sort raw ids before row numbers.
struct StoreKey {
  auto operator<=>(const StoreKey&) const = default;

  bool is_row = true;
  int64_t value = 0;
};

// Fills a store chunk by chunk, in key order. If it is interrupted at any point, a new writer that
// is given the same chunks resumes the work. Not thread-safe.
class StoreWriter {
 public:
  virtual ~StoreWriter() = default;

  // Returns true if an earlier writer has stored the whole chunk.
  virtual absl::StatusOr<bool> Has(std::span<const StoreKey> keys) = 0;
  // `rows` has a whole row for each key.
  virtual absl::Status Write(std::span<const StoreKey> keys, std::span<const std::byte> rows) = 0;
  // Returns true if the store may drop rows that were written, to make room.
  virtual bool may_evict() const { return false; }
  // Marks the store as complete. Until then it cannot be opened.
  virtual absl::Status Finish() = 0;
};

}  // namespace sparch
