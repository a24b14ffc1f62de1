#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/stores/store_writer.h"

namespace sparch {

// Copies a table from its file into stores. It takes 16 bytes of RAM for each id of an id map.
class StoreImport {
 public:
  // Reads the whole table once, to verify it and to compute its version. With `by_id`, the store is
  // keyed by raw ids, and replaces the table's id map.
  static absl::StatusOr<StoreImport> Prepare(const ModelFolder& folder, size_t table, bool by_id);

  // Returns the store's config, without its location.
  const v1::StoreConfig& config() const { return config_; }
  size_t size() const { return entries_.size() + leading_rows_ + (last_row_ ? 1 : 0); }

  // Calls `progress` with the number of entries, out of size(), that are stored so far.
  absl::Status WriteTo(StoreWriter& writer, const std::function<void(size_t)>& progress) const;

 private:
  explicit StoreImport(TableFile file) : file_(std::move(file)) {}

  absl::Status ReadIdMap(const ModelFolder::IdMapFiles& files);
  // Returns an entry's key in the store, and its row in the file.
  std::pair<StoreKey, int64_t> Entry(size_t index) const;
  // Returns the keys of the chunk that starts at the entry `first`.
  std::vector<StoreKey> Chunk(size_t first) const;
  absl::Status CheckNoneEvicted(StoreWriter& writer) const;

  TableFile file_;
  v1::StoreConfig config_;
  std::vector<std::pair<int64_t, int64_t>> entries_;  // (id, row), sorted by id
  // These rows are stored by number. In a store that is keyed by id, they are the fallback rows.
  size_t leading_rows_ = 0;
  std::optional<int64_t> last_row_;
};

}  // namespace sparch
