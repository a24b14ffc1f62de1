#include "sparse_arch/catalog/record.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace sparch {
namespace {

void AppendInteger(int64_t value, bool wide, std::vector<uint32_t>& record) {
  record.push_back(static_cast<uint32_t>(value));
  if (wide) record.push_back(static_cast<uint32_t>(value >> 32));
}

void AppendIds(std::span<const int64_t> ids, std::vector<uint32_t>& record) {
  const bool wide = !std::ranges::all_of(ids, std::in_range<int32_t, int64_t>);
  record.push_back(static_cast<uint32_t>(ids.size()) | (wide ? RecordReader::kWideIds : 0));
  for (const int64_t id : ids) AppendInteger(id, wide, record);
}

}  // namespace

size_t RecordWords(const CatalogSchema& catalog, std::span<const uint32_t> words) {
  size_t size = kKeyWords;
  if (size > words.size()) return 0;
  RecordReader reader(words.data());
  for (const CatalogColumn& column : catalog.columns) {
    if (size == words.size()) return 0;
    size += reader.Words(column);
    if (size > words.size()) return 0;
    reader.Skip(column);
  }
  return size;
}

void MakeRecords(const CatalogSchema& catalog, const ItemColumns& items,
                 absl::FunctionRef<void(std::span<const uint32_t> record)> use) {
  std::vector<size_t> starts(catalog.columns.size());
  std::vector<uint32_t> record;
  for (size_t item = 0; item < items.keys.size(); ++item) {
    record.clear();
    AppendInteger(items.keys[item], /*wide=*/true, record);
    for (size_t c = 0; c < starts.size(); ++c) {
      const CatalogColumn& column = catalog.columns[c];
      const ItemColumns::Column& values = items.columns[c];
      const size_t count = column.dim > 0 ? column.dim : values.lengths[item];
      if (column.dim == 0) AppendIds(std::span(values.ids).subspan(starts[c], count), record);
      for (size_t i = 0; i < count && (column.dim > 0 || column.weighted); ++i)
        record.push_back(std::bit_cast<uint32_t>(values.floats[starts[c] + i]));
      starts[c] += count;
    }
    use(record);
  }
}

}  // namespace sparch
