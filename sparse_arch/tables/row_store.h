#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "sparch/context.h"
#include "sparse_arch/tables/row_part.h"

namespace sparch {

// Which bytes of which rows to read, and where to put them.
struct RowFetch {
  size_t Slot(size_t index) const { return slots != nullptr ? slots[index] : index; }
  std::byte* Out(size_t index) const { return out + Slot(index) * part.size(); }

  // For keys [begin, end) alone.
  RowFetch Part(size_t begin, size_t end) const {
    const std::span<const int64_t> some = keys.subspan(begin, end - begin);
    if (slots != nullptr) return {some, part, out, found, slots + begin};
    return {some, part, Out(begin), found != nullptr ? found + begin : nullptr};
  }

  std::span<const int64_t> keys;  // distinct, and at least one
  RowPart part;
  std::byte* out = nullptr;
  // Null if the keys are row numbers, which must all be there. Otherwise they are raw ids, and this
  // gets, for each slot, whether the store has it.
  bool* found = nullptr;
  // The slot of each key. Null: its position.
  const uint32_t* slots = nullptr;
};

// A table that kernels cannot address. A batch gathers the rows that it needs from it.
// Thread-safe.
class RowStore {
 public:
  struct Counts {
    uint64_t hits = 0;
    uint64_t misses = 0;
  };

  virtual ~RowStore() = default;

  // Never blocks the caller while it waits. `context`, and what `fetch` points at, stay valid until
  // `done`, which may destroy the store.
  virtual void Fetch(const RowFetch& fetch, const Context& context, Done done) = 0;

  // Of its cache, if it has one.
  virtual Counts counts() const { return {}; }

  absl::Status FetchAndWait(const RowFetch& fetch) {
    const Context context;
    return Await([&](Done done) { Fetch(fetch, context, std::move(done)); });
  }
};

}  // namespace sparch
