#include "sparse_arch/stores/store_import.h"

#include <algorithm>

#include "base/status.h"
#include "sparse_arch/files/table_config.h"
#include "sparse_arch/tables/id_map.h"

namespace sparch {
namespace {

// These limit the size of a chunk. If they change, an interrupted import cannot be resumed.
constexpr size_t kChunkBytes = size_t{4} << 20;
constexpr size_t kChunkKeys = size_t{1} << 15;

}  // namespace

absl::StatusOr<StoreImport> StoreImport::Prepare(const ModelFolder& folder, size_t table,
                                                 bool by_id) {
  StoreImport import(folder.tables[table]);
  const TableInfo& info = import.file_.info();
  const absl::StatusOr<std::string> checksum = ReadChecksum(import.file_);
  if (!checksum.ok()) return checksum.status();
  import.leading_rows_ = static_cast<size_t>(info.rows);
  if (by_id) {
    if (auto status = import.ReadIdMap(*folder.id_maps[table]); !status.ok())
      return At(status, "id_map");
    if (info.unknown_row || info.out_of_range != OutOfRange::kModulo) import.leading_rows_ = 1;
    if (info.unknown_row > 0) import.last_row_ = info.unknown_row;
  }
  const std::string contents =
      Cat(*checksum, " ", info.stride, " ", HashOf(std::as_bytes(std::span(import.entries_))), " ",
          import.leading_rows_, " ", import.last_row_.value_or(0));
  v1::StoreConfig& config = import.config_;
  config.set_format_version(kStoreFormatVersion);
  config.set_version(HashOf(std::as_bytes(std::span(contents))));
  config.set_rows(info.rows);
  config.set_row_bytes(info.stride);
  config.set_keyed_by_id(by_id);
  return import;
}

absl::Status StoreImport::ReadIdMap(const ModelFolder::IdMapFiles& files) {
  const auto ids = ReadVector<int64_t>(files.ids);
  if (!ids.ok()) return ids.status();
  const auto rows = ReadVector<int64_t>(files.rows);
  if (!rows.ok()) return rows.status();
  if (auto status = IdMap::CheckRows(*ids, *rows, file_.info().rows); !status.ok()) return status;
  entries_.reserve(ids->size());
  bool has_largest = false;
  for (size_t i = 0; i < ids->size(); ++i) {
    if ((*ids)[i] != INT64_MAX || !std::exchange(has_largest, true))
      entries_.emplace_back((*ids)[i], (*rows)[i]);
  }
  std::ranges::sort(entries_);
  const auto twice = std::ranges::adjacent_find(entries_, {}, &std::pair<int64_t, int64_t>::first);
  return twice == entries_.end() ? absl::OkStatus()
                                 : Invalid("id ", twice->first, " is listed twice");
}

std::pair<StoreKey, int64_t> StoreImport::Entry(size_t index) const {
  if (index < entries_.size()) return {{false, entries_[index].first}, entries_[index].second};
  index -= entries_.size();
  const int64_t row = index < leading_rows_ ? static_cast<int64_t>(index) : *last_row_;
  return {{true, row}, row};
}

std::vector<StoreKey> StoreImport::Chunk(size_t first) const {
  const size_t step = std::clamp<size_t>(kChunkBytes / file_.info().stride, 1, kChunkKeys);
  std::vector<StoreKey> keys(std::min(step, size() - first));
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = Entry(first + i).first;
  return keys;
}

absl::Status StoreImport::CheckNoneEvicted(StoreWriter& writer) const {
  std::vector<StoreKey> keys;
  for (size_t first = 0; first < size(); first += keys.size()) {
    keys = Chunk(first);
    const absl::StatusOr<bool> stored = writer.Has(keys);
    if (!stored.ok()) return stored.status();
    if (!*stored) {
      return absl::ResourceExhaustedError(
          "the store evicted some of the rows during the import; give it more memory");
    }
  }
  return absl::OkStatus();
}

absl::Status StoreImport::WriteTo(StoreWriter& writer,
                                  const std::function<void(size_t)>& progress) const {
  const size_t stride = file_.info().stride;
  std::vector<StoreKey> keys;
  std::vector<std::byte> rows;
  for (size_t first = 0; first < size(); first += keys.size()) {
    progress(first);
    keys = Chunk(first);
    const absl::StatusOr<bool> stored = writer.Has(keys);
    if (!stored.ok()) return stored.status();
    if (*stored) continue;
    rows.resize(keys.size() * stride);
    // Rows that are adjacent in the file are read together.
    for (size_t begin = 0, end = 1; begin < keys.size(); begin = end++) {
      const int64_t row = Entry(first + begin).second;
      while (end < keys.size() &&
             Entry(first + end).second == row + static_cast<int64_t>(end - begin))
        ++end;
      const std::span run = std::span(rows).subspan(begin * stride, (end - begin) * stride);
      if (auto status = file_.ReadRows(row, run); !status.ok()) return status;
    }
    if (auto status = writer.Write(keys, rows); !status.ok()) return status;
  }
  progress(size());
  if (!writer.may_evict()) return writer.Finish();
  // A store that has lost rows must not be marked complete, and marking it takes room too.
  absl::Status status = CheckNoneEvicted(writer);
  if (status.ok()) status = writer.Finish();
  return status.ok() ? CheckNoneEvicted(writer) : status;
}

}  // namespace sparch
