#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "base/file.h"
#include "sparse_arch/tables/table_info.h"

namespace sparch {

// A table's rows in an open file. Thread-safe.
class TableFile {
 public:
  TableFile(TableInfo info, std::shared_ptr<const File> file, uint64_t offset)
      : info_(std::move(info)), file_(std::move(file)), offset_(offset) {}

  const TableInfo& info() const { return info_; }

  // Fills `out`, a whole number of strides, with rows from `first_row` on. Fails on a scale or a
  // bias that is not finite.
  absl::Status ReadRows(int64_t first_row, std::span<std::byte> out) const;

 private:
  TableInfo info_;
  std::shared_ptr<const File> file_;
  uint64_t offset_;
};

}  // namespace sparch
