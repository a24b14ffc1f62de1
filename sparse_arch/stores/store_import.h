#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/stores/store_writer.h"

namespace sparch {

// A table on its way from its file into stores. It holds 16 bytes for each id of its id map.
class StoreImport {
 public:
  // Reads the whole table once, to check it and to work out its version. With `by_id`, the store
  // takes the place of the table's id map.
  static absl::StatusOr<StoreImport> Prepare(const ModelFolder& folder, size_t table, bool by_id);

  // All but where the store is.
  const v1::StoreConfig& config() const { return config_; }
  size_t size() const { return entries_.size() + leading_rows_ + (last_row_ ? 1 : 0); }

  // `progress` is told how many of size() are stored.
  absl::Status WriteTo(StoreWriter& writer, const std::function<void(size_t)>& progress) const;

 private:
  explicit StoreImport(TableFile file) : file_(std::move(file)) {}

  absl::Status ReadIdMap(const ModelFolder::IdMapFiles& files);
  // With its row.
  std::pair<StoreKey, int64_t> Entry(size_t index) const;

  TableFile file_;
  v1::StoreConfig config_;
  std::vector<std::pair<int64_t, int64_t>> entries_;  // ids, ascending, and their rows
  // Stored by number. With ids, these are the ones that can stand in for another id.
  size_t leading_rows_ = 0;
  std::optional<int64_t> last_row_;
};

}  // namespace sparch
