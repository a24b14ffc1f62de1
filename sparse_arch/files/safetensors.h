// The safetensors format: a 64-bit header size, a JSON header, then the tensors' bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "kernels/row_format.h"

namespace sparch {

struct StoredTensor {
  std::string dtype;  // "F32", "U8", ...
  std::vector<uint64_t> shape;
  uint64_t offset = 0;  // from the start of the file
  uint64_t bytes = 0;
};

using TensorIndex = std::map<std::string, StoredTensor>;

using TensorMetadata = std::map<std::string, std::string>;

// Reads the header, and checks that its tensors cover the rest of the file without gap or overlap.
absl::StatusOr<TensorIndex> ReadTensorIndex(const File& file, TensorMetadata* metadata = nullptr);

struct TensorToWrite {
  std::string name;
  std::string dtype;
  std::vector<uint64_t> shape;  // The first dimension is the rows.
  // Fills `out` with whole rows from `first_row` on. It is called in row order.
  std::function<absl::Status(uint64_t first_row, std::span<std::byte> out)> fill;
};

// Describes a tensor that is already in memory. `bytes` must stay valid until it is written.
TensorToWrite WholeTensor(std::string name, std::string dtype, std::vector<uint64_t> shape,
                          std::span<const std::byte> bytes);

// Writes a new file, holding only a few rows in memory at a time. Returns each tensor's checksum.
absl::StatusOr<std::vector<std::string>> WriteSafetensors(const std::string& path,
                                                          std::span<const TensorToWrite> tensors,
                                                          const TensorMetadata& metadata = {});

// Returns the dtype that stores rows of `format`, which is "U8" for the packed formats.
std::string_view DtypeOf(RowFormat format);

}  // namespace sparch
