#include "tools/model/item_changes.h"

#include <algorithm>

#include "sparse_arch/catalog/record.h"

namespace sparch::tools {

void ItemChanges::Add(const Update& update) {
  for (const int64_t key : update.remove_keys) records_[key] = std::vector<uint32_t>();
  if (update.items.keys.empty()) return;
  MakeRecords(*folder_.schema.catalog, update.items, [this](std::span<const uint32_t> record) {
    records_[ReadWide(record.data())].assign(record.begin(), record.end());
  });
}

absl::Status ItemChanges::Merge(TakeRecord take) const {
  absl::Status status = ReadRecords(folder_, [&](std::span<const uint32_t> record) {
    if (!records_.contains(ReadWide(record.data()))) take(record);
  });
  std::vector<int64_t> keys;
  for (const auto& [key, record] : records_) {
    if (!record.empty()) keys.push_back(key);
  }
  std::ranges::sort(keys);
  for (const int64_t key : keys) take(records_.at(key));
  return status;
}

}  // namespace sparch::tools
