#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "kernels/pool_task.h"
#include "sparse_arch/tables/buckets.h"

namespace sparch {

// The rule for an id that is outside the table.
enum class OutOfRange : uint8_t { kReject, kSkip, kRowZero, kModulo };

// The values are in the same order as the config's.
enum class Optimizer : uint8_t { kUnknown, kSgd, kRowwiseAdagrad, kAdagrad, kAdam };

// Returns the number of fp32 values of optimizer state per row, if that is known.
constexpr std::optional<size_t> StateValues(Optimizer optimizer, size_t dim) {
  if (optimizer == Optimizer::kUnknown) return std::nullopt;
  if (optimizer == Optimizer::kSgd) return 0;
  if (optimizer == Optimizer::kRowwiseAdagrad) return 1;
  return optimizer == Optimizer::kAdagrad ? dim : 2 * dim;
}

struct Columns {
  auto operator<=>(const Columns&) const = default;
  uint32_t size() const { return end - begin; }

  uint32_t begin = 0;
  uint32_t end = 0;
};

// The device or store that a shard is placed on.
struct Home {
  // The values are in the same order as the config's.
  enum Kind : uint8_t { kAuto, kGpu, kRam, kSsd, kRedis };

  auto operator<=>(const Home&) const = default;
  bool is_store() const { return kind == kSsd || kind == kRedis; }

  // Returns the name that metrics and `sparch plan` use.
  std::string name() const {
    if (kind == kGpu) return "cuda:" + std::to_string(gpu.value_or(0));
    if (kind == kRedis) return "redis";
    return kind == kSsd ? "ssd" : "cpu";
  }

  Kind kind = kAuto;
  std::optional<uint32_t> gpu;
};

// A table's shape, format and settings.
struct TableInfo {
  size_t bytes() const { return static_cast<size_t>(rows) * stride; }

  // Returns a view of this table's rows at `address`, laid out as in its file.
  TableView ViewAt(const std::byte* address) const {
    return {address, stride, dim, format, false, static_cast<size_t>(rows)};
  }

  // Describes some columns as they are loaded, which is without optimizer state.
  TableInfo Slice(Columns columns) const {
    TableInfo slice = *this;
    if (columns.size() == dim && state_offset == 0) return slice;
    slice.dim = columns.size();
    slice.stride = RowBytes(format, slice.dim);
    slice.state_offset = 0;
    return slice;
  }

  // Returns the number of optimizer state values per row, if the optimizer or the rows give it.
  std::optional<size_t> state_values() const {
    if (optimizer != Optimizer::kUnknown || state_offset == 0) return StateValues(optimizer, dim);
    return (stride - state_offset) / sizeof(float);
  }

  // Returns true if its id map has a rule of its own for unknown ids.
  bool takes_unknown_ids() const { return unknown_row || buckets || drops_unknown; }
  // Returns true if an id that is outside the table or its id map fails the request.
  bool rejects_unknown_ids() const {
    return out_of_range == OutOfRange::kReject && !takes_unknown_ids();
  }

  std::string name;
  RowFormat format = RowFormat::kFp32;
  int64_t rows = 0;
  uint32_t dim = 0;
  size_t stride = 0;  // bytes per row in its file
  OutOfRange out_of_range = OutOfRange::kReject;
  bool has_id_map = false;
  std::optional<int64_t> unknown_row;  // The fallback row for ids that the map lacks.
  bool keyed_by_id = false;            // The store is keyed by raw ids, and replaces the id map.
  bool is_mutable = false;
  Optimizer optimizer = Optimizer::kUnknown;
  size_t state_offset = 0;  // This is 0 if the rows have no optimizer state.
  // An id map may have one of these two instead of an unknown_row.
  std::optional<Buckets> buckets;
  bool drops_unknown = false;
};

// Returns the row for an id that is outside the table or its id map, or kSkippedId if none.
constexpr int64_t FallbackRow(int64_t id, const TableInfo& table) {
  if (table.unknown_row) return *table.unknown_row;
  if (table.buckets) return table.buckets->RowOf(id);
  if (table.drops_unknown) return kSkippedId;
  if (table.out_of_range == OutOfRange::kModulo) {
    const int64_t remainder = id % table.rows;
    return remainder < 0 ? remainder + table.rows : remainder;
  }
  return table.out_of_range == OutOfRange::kRowZero && id != -1 ? 0 : kSkippedId;
}

// Release 0.1 offers FallbackRow under this name.
constexpr int64_t StandIn(int64_t id, const TableInfo& table) { return FallbackRow(id, table); }

}  // namespace sparch
