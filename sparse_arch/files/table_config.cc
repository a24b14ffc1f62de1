#include "sparse_arch/files/table_config.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "sparch/limits.h"
#include "sparse_arch/files/config.h"

namespace sparch {
namespace {

absl::StatusOr<RowFormat> FormatOf(const v1::TableConfig& config, const StoredTensor& tensor) {
  const bool stated = config.format() != v1::ROW_FORMAT_UNSPECIFIED;
  if (tensor.dtype == "U8") {
    if (!stated || !config.has_dim()) return Invalid("a uint8 tensor needs \"format\" and \"dim\"");
    return FromProto(config.format());
  }
  for (const v1::RowFormat format : {v1::FP32, v1::FP16, v1::BF16}) {
    if (tensor.dtype != DtypeOf(FromProto(format))) continue;
    if (!stated || config.format() == format) return FromProto(format);
    return Invalid("its format is ", v1::RowFormat_Name(config.format()),
                   ", but its tensor's dtype is ", tensor.dtype);
  }
  return Invalid("its tensor's dtype is ", Quote(tensor.dtype), ", not F32, F16, BF16 or U8");
}

absl::StatusOr<TableInfo> DescribeRows(const v1::TableConfig& config, const StoredTensor& tensor) {
  if (tensor.shape.size() != 2) {
    return Invalid("its tensor has ", tensor.shape.size(), " dimensions, not 2");
  }
  const absl::StatusOr<RowFormat> format = FormatOf(config, tensor);
  if (!format.ok()) return format.status();
  if (tensor.bytes == 0) return Invalid("its tensor is empty");
  const uint64_t dim = config.has_dim() ? config.dim() : tensor.shape[1];
  if (dim == 0 || dim > kMaxColumns) return Invalid("dim ", dim, " is not from 1 to ", kMaxColumns);

  const uint64_t stride = tensor.bytes / tensor.shape[0];
  const std::string& format_name = v1::RowFormat_Name(ToProto(*format));
  if (stride < RowBytes(*format, dim)) {
    return Invalid("dim ", dim, " in ", format_name, " needs ", RowBytes(*format, dim),
                   " bytes a row, but its tensor has ", stride);
  }
  if (stride * 8 % ElementBits(*format) != 0) {
    return Invalid("rows of ", stride, " bytes do not hold whole ", format_name, " elements");
  }
  const auto rows = static_cast<int64_t>(tensor.shape[0]);
  const OutOfRange out_of_range = FromProto(config.out_of_range());
  return TableInfo{config.name(), *format, rows, static_cast<uint32_t>(dim), stride, out_of_range};
}

template <typename Config>
Home HomeOf(const Config& config) {
  return {static_cast<Home::Kind>(config.placement()),
          config.has_gpu() ? std::optional(config.gpu()) : std::nullopt};
}

absl::StatusOr<StoredTensor> TensorOfStore(const v1::StoreConfig& store) {
  if (store.format_version() > kStoreFormatVersion)
    return Invalid("its store's format_version ", store.format_version(), " needs a newer sparch");
  const auto rows = static_cast<uint64_t>(store.rows());
  uint64_t bytes = 0;
  if (store.format_version() == 0 || store.rows() < 1 || store.version().empty() ||
      !std::ranges::all_of(store.version(), absl::ascii_isxdigit) ||
      (store.folder().empty() && store.redis().empty()) || store.row_bytes() > UINT32_MAX ||
      __builtin_mul_overflow(rows, store.row_bytes(), &bytes) || bytes > kMaxTableBytes ||
      store.index_bytes() > kMaxTableBytes) {
    return Invalid("its \"store\" entry is incomplete or invalid; `sparch import` writes it");
  }
  return StoredTensor{"U8", {rows, store.row_bytes()}, 0, bytes};
}

absl::Status CheckShards(const v1::TableConfig& config, const TableInfo& table) {
  if (config.shards_size() > 0 && (config.placement() != v1::AUTO || config.has_gpu()))
    return Invalid("it has shards, so set \"placement\" and \"gpu\" on each shard instead");
  uint64_t columns = 0;
  for (const v1::ColumnShard& shard : config.shards()) {
    if (shard.columns() == 0) return Invalid("a shard has no columns");
    if (columns % ColumnsPerByte(table.format) != 0) {
      return Invalid("a shard starts at column ", columns,
                     ", inside a byte; in this format they start at multiples of ",
                     ColumnsPerByte(table.format));
    }
    columns += shard.columns();
  }
  if (config.shards_size() > 0 && columns != table.dim)
    return Invalid("its shards have ", columns, " columns, but its dim is ", table.dim);
  for (const auto& [range, home] : ConfiguredShards(config, table.dim)) {
    if (home.gpu && home.kind != Home::kGpu) return Invalid("\"gpu\" needs placement: GPU");
    if (home.is_store() && table.is_mutable) {
      return Invalid(
          "only tables in RAM or on a GPU can be mutable, because a store is shared "
          "and written once; this one is ",
          home.kind == Home::kSsd ? "on SSD" : "in Redis");
    }
  }
  if (config.cache_bytes() > kMaxTableBytes) return Invalid("cache_bytes is too large");
  return absl::OkStatus();
}

absl::Status CheckState(const TableInfo& table) {
  if (table.state_offset == 0) return absl::OkStatus();
  const size_t weights = RowBytes(table.format, table.dim);
  if (table.optimizer == Optimizer::kSgd)
    return Invalid("SGD has no state, but there is a state_offset");
  if (table.state_offset < weights) {
    return Invalid("state_offset ", table.state_offset, " is inside the ", weights,
                   " bytes of weights; a tensor with state needs \"dim\"");
  }
  const size_t end =
      table.state_offset + StateValues(table.optimizer, table.dim).value_or(1) * sizeof(float);
  if (end <= table.stride) return absl::OkStatus();
  return Invalid("with its optimizer's state a row needs ", end, " bytes, but has ", table.stride);
}

absl::Status ReadUnknownIdRule(const v1::IdMapConfig& config, TableInfo& table) {
  const std::array rules = {config.has_unknown_row(), config.has_buckets(), config.drop_unknown()};
  if (std::ranges::count(rules, true) > 1)
    return Invalid("its id map may have only one of unknown_row, buckets and drop_unknown");
  if (table.keyed_by_id && (config.has_buckets() || config.drop_unknown()))
    return Invalid("its store is keyed by id, so it cannot have buckets or drop_unknown");
  table.drops_unknown = config.drop_unknown();
  if (config.has_unknown_row()) {
    const int64_t row = table.unknown_row.emplace(config.unknown_row());
    if (row < 0 || row >= table.rows)
      return Invalid("unknown_row ", row, " is outside its ", table.rows, " rows");
  }
  if (!config.has_buckets()) return absl::OkStatus();
  const v1::Buckets& buckets = config.buckets();
  const std::vector<int64_t> bounds(buckets.bounds().begin(), buckets.bounds().end());
  table.buckets = {bounds, buckets.ids_per_bucket(), buckets.hash_local_ids(),
                   buckets.fallback_rows()};
  const auto too_small = [&](int64_t begin, int64_t end) {
    return end <= begin || end - begin < buckets.fallback_rows();
  };
  if (bounds.size() < 2 || bounds[0] < 0 || bounds.back() > table.rows ||
      buckets.fallback_rows() < 0 || std::ranges::adjacent_find(bounds, too_small) != bounds.end())
    return Invalid("its buckets must lie in its ", table.rows, " rows, with their fallback rows");
  return absl::OkStatus();
}

}  // namespace

std::vector<ConfiguredShard> ConfiguredShards(const v1::TableConfig& config, uint32_t dim) {
  if (config.shards().empty()) return {{{0, dim}, HomeOf(config)}};
  std::vector<ConfiguredShard> shards;
  uint32_t begin = 0;
  for (const v1::ColumnShard& shard : config.shards()) {
    shards.push_back({{begin, begin + shard.columns()}, HomeOf(shard)});
    begin += shard.columns();
  }
  return shards;
}

bool HasTensor(const v1::TableConfig& config) {
  const auto in_store = [](const ConfiguredShard& shard) { return shard.home.is_store(); };
  return !config.has_store() || !std::ranges::all_of(ConfiguredShards(config, 0), in_store);
}

absl::StatusOr<TableInfo> DescribeTable(const v1::TableConfig& config, const StoredTensor* tensor) {
  const v1::StoreConfig& store = config.store();
  const absl::StatusOr<StoredTensor> stored =
      config.has_store() ? TensorOfStore(store) : StoredTensor();
  if (!stored.ok()) return stored.status();
  absl::StatusOr<TableInfo> table = DescribeRows(config, tensor != nullptr ? *tensor : *stored);
  if (!table.ok()) return table;
  if (config.has_store() && (store.rows() != table->rows || store.row_bytes() != table->stride))
    return Invalid("its store and its tensor have different shapes");
  table->keyed_by_id = store.keyed_by_id();
  if (table->keyed_by_id && (tensor != nullptr || config.id_map().has_ids()))
    return Invalid("its store is keyed by id, so every shard must be placed in the store");
  table->has_id_map = config.has_id_map() || table->keyed_by_id;
  table->optimizer = static_cast<Optimizer>(config.optimizer());
  table->state_offset = config.state_offset();
  table->is_mutable = config.mutable_();
  absl::Status status = ReadUnknownIdRule(config.id_map(), *table);
  if (status.ok()) status = CheckShards(config, *table);
  if (status.ok()) status = CheckState(*table);
  if (!status.ok()) return status;
  return table;
}

}  // namespace sparch
