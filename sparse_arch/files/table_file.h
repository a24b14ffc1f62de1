#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/file.h"
#include "sparse_arch/files/checksum.h"
#include "sparse_arch/tables/row_part.h"

namespace sparch {

// A table's rows in an open file. A one-dimensional tensor is a table of dim 1. Thread-safe.
class TableFile {
 public:
  // Options for a TableReader of this file.
  struct Reading {
    // The maximum number of threads that read. With 0, the executor chooses.
    int threads = 0;
    // Called on any thread with the size of each block before it is read. An error stops the read.
    std::function<absl::Status(size_t bytes)> on_block;
  };

  // `checksum` may be empty. `file` is null if the rows are only in a store.
  TableFile(TableInfo info, std::shared_ptr<const File> file, uint64_t offset, std::string checksum)
      : info_(std::move(info)),
        stored_stride_(info_.stride),
        file_(std::move(file)),
        offset_(offset),
        checksum_(std::move(checksum)) {}

  const TableInfo& info() const { return info_; }
  bool has_rows() const { return file_ != nullptr; }
  // Returns a view of some columns. Its checksum still covers the whole rows.
  TableFile Slice(Columns columns) const;
  // Returns the checksum that the config states, which may be empty.
  const std::string& checksum() const { return checksum_; }
  const Reading& reading() const { return reading_; }
  void set_reading(Reading reading) { reading_ = std::move(reading); }

  // Fills `out`, whose size is a multiple of the stride, with the rows from `first_row` on. Fails
  // if a scale or a bias is not finite.
  absl::Status ReadRows(int64_t first_row, std::span<std::byte> out) const;

 private:
  friend class TableReader;

  // Reads whole rows, even if this is a slice.
  absl::Status ReadStored(uint64_t first_row, std::span<std::byte> out) const;
  // Does what ReadRows does, and passes the whole stored rows to `on_rows`.
  absl::Status Read(uint64_t first_row, std::span<std::byte> out,
                    absl::FunctionRef<void(std::span<const std::byte>)> on_rows) const;

  TableInfo info_;
  size_t stored_stride_;
  std::optional<RowPart> part_;  // Set if this is a slice.
  std::shared_ptr<const File> file_;
  uint64_t offset_;
  std::string checksum_;
  Reading reading_;
};

// Reads a whole table in blocks, and verifies its checksum.
class TableReader {
 public:
  struct Block {
    size_t first_row;
    size_t rows;
  };

  explicit TableReader(const TableFile& file)
      : file_(file), checksum_(static_cast<size_t>(file.info().rows), file.stored_stride_) {}

  size_t blocks() const { return checksum_.blocks(); }
  Block block(size_t index) const;

  // `out` must have room for the block. Different blocks may be read from different threads.
  absl::Status Read(size_t index, std::byte* out);
  // Call these two after every block has been read. Finish fails if the checksum is wrong.
  absl::Status Finish() const;
  std::string checksum() const { return checksum_.Finish(); }

 private:
  const TableFile& file_;
  Checksum checksum_;
};

// Reads and verifies a table without keeping it, and returns its actual checksum.
absl::StatusOr<std::string> ReadChecksum(const TableFile& file);

// Reads and verifies a whole table. `out` must have room for it.
absl::Status ReadWhole(const TableFile& file, std::byte* out);

// Reads and verifies a one-dimensional tensor of T.
template <typename T>
absl::StatusOr<std::vector<T>> ReadVector(const TableFile& file) {
  std::vector<T> values(static_cast<size_t>(file.info().rows));
  absl::Status status = ReadWhole(file, reinterpret_cast<std::byte*>(values.data()));
  if (!status.ok()) return status;
  return values;
}

}  // namespace sparch
