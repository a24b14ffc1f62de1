#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/hash/hash.h"
#include "absl/status/statusor.h"
#include "sparse_arch/tables/table_info.h"

namespace sparch {

class Reservation;

// Maps raw 64-bit ids to a table's rows. A large map is split by hash into at most 128 parts, so
// that it can grow without a second copy of all of it. Const methods are thread-safe.
class IdMap {
 public:
  // Runs a change while nobody reads the map.
  using Exclusive = absl::FunctionRef<void(absl::FunctionRef<void()> change)>;

  // Returns the memory that a map of this many ids takes.
  static size_t Bytes(size_t ids);

  static absl::Status CheckRows(std::span<const int64_t> ids, std::span<const int64_t> rows,
                                int64_t table_rows);

  // Returns a map that has only these entries. See Add.
  static absl::StatusOr<IdMap> Build(std::span<const int64_t> ids, std::span<const int64_t> rows,
                                     int64_t table_rows);

  IdMap() : IdMap(0) {}
  // Makes an empty map that has room for this many ids.
  explicit IdMap(size_t ids);

  // Maps each new id ids[i] to rows[i], which must be below `table_rows`. Only INT64_MAX may
  // repeat, because TorchRec marks empty slots with it. As in TorchRec, its first entry is used.
  absl::Status Add(std::span<const int64_t> ids, std::span<const int64_t> rows, int64_t table_rows);

  std::optional<int64_t> Find(int64_t id) const {
    const Rows& rows = parts_[PartOf(id)].rows;
    const auto entry = rows.find(id);
    return entry == rows.end() ? std::nullopt : std::optional(entry->second);
  }

  void Prefetch(int64_t id) const { parts_[PartOf(id)].rows.prefetch(id); }

  void Admit(int64_t id, int64_t row) { Insert(id, row).first->second = row; }
  void Evict(int64_t id) { parts_[PartOf(id)].rows.erase(id); }

  // Ensures that admitting `ids` neither allocates nor rehashes. Others may read the map meanwhile:
  // full parts are copied a few at a time, and swapped in through `exclusive`. `memory` grows by
  // what the map does, and for a while by the old parts too. If it cannot, nothing changes.
  absl::Status MakeRoomFor(
      std::span<const int64_t> ids, Reservation& memory,
      Exclusive exclusive = [](absl::FunctionRef<void()> change) { change(); });

  // These two assume that the new ids spread evenly over the parts.
  bool HasRoomFor(size_t more) const;
  IdMap WithRoomFor(size_t more) const;

  // Returns the memory that the map takes now.
  size_t bytes() const;

  // Returns (id, row) pairs in order of id.
  std::vector<std::pair<int64_t, int64_t>> Sorted() const;

 private:
  // Takes large blocks straight from the system, so that a part which is replaced returns to it.
  template <typename T>
  struct Allocator {
    using value_type = T;

    Allocator() = default;
    template <typename Other>
    explicit Allocator(const Allocator<Other>& /*other*/) {}

    T* allocate(size_t count) { return static_cast<T*>(AllocateBlock(count * sizeof(T))); }
    void deallocate(T* block, size_t count) { FreeBlock(block, count * sizeof(T)); }
    bool operator==(const Allocator&) const = default;
  };
  using Rows = absl::flat_hash_map<int64_t, int64_t, absl::Hash<int64_t>, std::equal_to<>,
                                   Allocator<std::pair<const int64_t, int64_t>>>;

  // A hash table that never grows by itself, because abseil's do not survive a failed allocation.
  struct Part {
    explicit Part(size_t slots);

    // Returns the size of a copy that has room for `more` ids.
    size_t SlotsFor(size_t more) const;
    Part WithRoomFor(size_t more) const;

    Rows rows;
    size_t room;  // The number of new ids that fit. An evicted id does not always free its slot.
  };

  static void* AllocateBlock(size_t bytes);
  static void FreeBlock(void* block, size_t bytes);

  // This uses the high bits of the hash, and a part uses the low ones.
  size_t PartOf(int64_t id) const { return (absl::Hash<int64_t>()(id) >> 32) * part_count_ >> 32; }
  std::pair<Rows::iterator, bool> Insert(int64_t id, int64_t row);

  std::vector<Part> parts_;
  size_t part_count_;  // This spares lookups the division in parts_.size().
};

// Returns the row of `id`, or nullopt if it is out of range. `map` is null if the table has no id
// map. If the table's store is keyed by id, this returns the id itself for the store to look up.
inline std::optional<int64_t> FindRow(int64_t id, const TableInfo& table, const IdMap* map) {
  if (map != nullptr) return map->Find(id);
  if (table.keyed_by_id) return id;
  return id >= 0 && id < table.rows ? std::optional(id) : std::nullopt;
}

}  // namespace sparch
