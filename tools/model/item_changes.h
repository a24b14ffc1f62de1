#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "sparse_arch/updates/update.h"
#include "tools/model/record_file.h"

namespace sparch::tools {

// The combined effect of several updates on a folder's catalog.
class ItemChanges {
 public:
  // `folder` must outlive this.
  explicit ItemChanges(const ModelFolder& folder) : folder_(folder) {}

  void Add(const Update& update);
  bool empty() const { return records_.empty(); }

  // Passes on the base's items that have not changed, and then the others in the order of their
  // keys.
  absl::Status Merge(TakeRecord take) const;

 private:
  const ModelFolder& folder_;
  absl::flat_hash_map<int64_t, std::vector<uint32_t>> records_;  // A removed item's is empty.
};

}  // namespace sparch::tools
