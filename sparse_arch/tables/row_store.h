#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "sparch/context.h"
#include "sparse_arch/tables/row_part.h"

namespace sparch {

// Says which bytes of which rows to read, and where to put them.
struct RowFetch {
  size_t Slot(size_t index) const { return slots != nullptr ? slots[index] : index; }
  std::byte* Out(size_t index) const { return out + Slot(index) * part.size(); }

  // Returns the fetch of keys [begin, end) only.
  RowFetch Part(size_t begin, size_t end) const {
    const std::span<const int64_t> some = keys.subspan(begin, end - begin);
    if (slots != nullptr) return {some, part, out, found, slots + begin};
    return {some, part, Out(begin), found != nullptr ? found + begin : nullptr};
  }

  std::span<const int64_t> keys;  // They are distinct, and there is at least one.
  RowPart part;
  std::byte* out = nullptr;
  // If this is null, the keys are row numbers, which must all exist. Otherwise they are raw ids,
  // and the store sets found[slot] to whether it has each.
  bool* found = nullptr;
  // The output slot of each key. If this is null, key i goes to slot i.
  const uint32_t* slots = nullptr;
};

// A table that kernels cannot address, such as one on SSD. A request first gathers the rows that it
// needs from it. Thread-safe.
class RowStore {
 public:
  struct Counts {
    uint64_t hits = 0;
    uint64_t misses = 0;
  };

  virtual ~RowStore() = default;

  // Neither throws nor blocks on I/O. It may call Context::Checkpoint, so the caller must hold no
  // lock. `context`, and the memory that `fetch` points to, must stay valid until `done` is called.
  // `done` may destroy the store, and must not throw.
  virtual void Fetch(const RowFetch& fetch, const Context& context, Done done) = 0;

  // Returns the counts of the store's cache, if it has one.
  virtual Counts counts() const { return {}; }

  absl::Status FetchAndWait(const RowFetch& fetch) {
    const Context context;
    return Await([&](Done done) { Fetch(fetch, context, std::move(done)); });
  }
};

}  // namespace sparch
