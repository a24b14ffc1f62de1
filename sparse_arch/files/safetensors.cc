#include "sparse_arch/files/safetensors.h"

#include <simdjson.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>
#include <optional>

#include "absl/strings/str_join.h"
#include "base/json.h"
#include "base/status.h"
#include "sparse_arch/files/checksum.h"

namespace sparch {
namespace {

static_assert(std::endian::native == std::endian::little, "files and messages are little-endian");

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The safetensors library has the same limit.

// Returns nullopt for a dtype that no table can have. The size of such a tensor is not checked.
std::optional<uint64_t> ElementBytes(std::string_view dtype) {
  if (dtype == "F64" || dtype == "I64" || dtype == "U64") return 8;
  if (dtype == "F32" || dtype == "I32" || dtype == "U32") return 4;
  if (dtype == "F16" || dtype == "BF16" || dtype == "I16" || dtype == "U16") return 2;
  if (dtype == "U8" || dtype == "I8" || dtype == "BOOL") return 1;
  return std::nullopt;
}

absl::StatusOr<std::vector<uint64_t>> Numbers(simdjson::dom::element entry, const char* field) {
  simdjson::dom::array array;
  if (entry[field].get(array) != simdjson::SUCCESS)
    return Invalid("it has no list \"", field, "\"");
  std::vector<uint64_t> numbers;
  for (const simdjson::dom::element item : array) {
    if (item.get(numbers.emplace_back()) != simdjson::SUCCESS) {
      return Invalid("\"", field, "\" must hold non-negative integers");
    }
  }
  return numbers;
}

// The returned offset is relative to the end of the header.
absl::StatusOr<StoredTensor> ParseEntry(simdjson::dom::element entry) {
  std::string_view dtype;
  if (entry["dtype"].get(dtype) != simdjson::SUCCESS) return Invalid("it has no \"dtype\"");
  const auto shape = Numbers(entry, "shape");
  if (!shape.ok()) return shape.status();
  const auto range = Numbers(entry, "data_offsets");
  if (!range.ok()) return range.status();
  if (range->size() != 2 || range->front() > range->back()) {
    return Invalid("\"data_offsets\" must be a start and an end");
  }
  const uint64_t bytes = range->back() - range->front();
  if (std::optional<uint64_t> needed = ElementBytes(dtype)) {
    for (const uint64_t size : *shape) {
      if (__builtin_mul_overflow(*needed, size, &*needed)) return Invalid("its shape is too large");
    }
    if (*needed != bytes) return Invalid("its shape needs ", *needed, " bytes, but it has ", bytes);
  }
  return StoredTensor{std::string(dtype), *shape, range->front(), bytes};
}

// The format allows only string values, so others are ignored.
TensorMetadata ParseMetadata(simdjson::dom::element entry) {
  TensorMetadata metadata;
  simdjson::dom::object fields;
  if (entry.get(fields) != simdjson::SUCCESS) return metadata;
  for (const auto [key, value] : fields) {
    std::string_view text;
    if (value.get(text) == simdjson::SUCCESS) metadata.emplace(key, text);
  }
  return metadata;
}

absl::StatusOr<TensorIndex> ParseHeader(const simdjson::padded_string& header,
                                        TensorMetadata* metadata) {
  simdjson::dom::parser parser;
  simdjson::dom::object entries;
  if (const auto error = parser.parse(header).get(entries); error != simdjson::SUCCESS) {
    return Invalid("its header is not a JSON object: ", simdjson::error_message(error));
  }
  TensorIndex index;
  for (const auto [name, entry] : entries) {
    if (name == "__metadata__") {
      if (metadata != nullptr) *metadata = ParseMetadata(entry);
      continue;
    }
    absl::StatusOr<StoredTensor> tensor = ParseEntry(entry);
    if (!tensor.ok()) return At(tensor.status(), "tensor ", Quote(name));
    if (!index.emplace(name, *std::move(tensor)).second) {
      return Invalid("tensor ", Quote(name), " is listed twice");
    }
  }
  return index;
}

absl::Status CheckContiguous(const TensorIndex& index, uint64_t data_bytes) {
  std::vector<const TensorIndex::value_type*> in_order;
  for (const auto& entry : index) in_order.push_back(&entry);
  std::ranges::sort(in_order, {}, [](const auto* entry) {
    return std::pair(entry->second.offset, entry->second.bytes);
  });
  uint64_t end = 0;
  for (const auto* entry : in_order) {
    const auto& [name, tensor] = *entry;
    if (tensor.offset != end) {
      return Invalid("tensor ", Quote(name),
                     tensor.offset < end ? " overlaps the one before it" : " follows a gap");
    }
    end += tensor.bytes;
    if (end > data_bytes) {
      return Invalid("truncated: tensor ", Quote(name), " ends ", end - data_bytes,
                     " bytes past the end of the file");
    }
  }
  if (end != data_bytes) return Invalid(data_bytes - end, " extra bytes follow the last tensor");
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> ReadHeaderSize(const File& file) {
  std::array<char, 8> start{};
  if (file.size() < start.size()) {
    return Invalid(file.path(), ": truncated: it has only ", file.size(), " bytes");
  }
  if (auto status = file.ReadAt(0, std::as_writable_bytes(std::span(start))); !status.ok()) {
    return status;
  }
  const auto size = std::bit_cast<uint64_t>(start);
  if (size > kMaxHeaderBytes) {
    return Invalid(
        file.path(), ": not a safetensors file: it starts with ",
        Quote({start.data(), start.size()}),
        "; a Git LFS pointer needs `git lfs pull`, and a checkpoint needs sparch.export");
  }
  if (size > file.size() - start.size())
    return Invalid(file.path(), ": truncated inside its header");
  return size;
}

}  // namespace

absl::StatusOr<TensorIndex> ReadTensorIndex(const File& file, TensorMetadata* metadata) {
  const absl::StatusOr<uint64_t> size = ReadHeaderSize(file);
  if (!size.ok()) return size.status();
  simdjson::padded_string header(*size);
  const std::span bytes = std::as_writable_bytes(std::span(header.data(), *size));
  if (auto status = file.ReadAt(8, bytes); !status.ok()) return status;
  absl::StatusOr<TensorIndex> index = ParseHeader(header, metadata);
  if (!index.ok()) return At(index.status(), file.path());
  const uint64_t data_start = 8 + *size;
  if (auto status = CheckContiguous(*index, file.size() - data_start); !status.ok()) {
    return At(status, file.path());
  }
  for (auto& [name, tensor] : *index) tensor.offset += data_start;
  return index;
}

TensorToWrite WholeTensor(std::string name, std::string dtype, std::vector<uint64_t> shape,
                          std::span<const std::byte> bytes) {
  return {std::move(name), std::move(dtype), std::move(shape),
          [bytes](uint64_t /*first_row*/, std::span<std::byte> out) mutable {
            std::copy_n(bytes.begin(), out.size(), out.begin());
            bytes = bytes.subspan(out.size());
            return absl::OkStatus();
          }};
}

absl::StatusOr<std::vector<std::string>> WriteSafetensors(const std::string& path,
                                                          std::span<const TensorToWrite> tensors,
                                                          const TensorMetadata& metadata) {
  std::vector<uint64_t> row_bytes;
  std::string header = "{";
  const auto field = [](std::string* out, const auto& entry) {
    *out += Cat(JsonString(entry.first), ":", JsonString(entry.second));
  };
  if (!metadata.empty())
    header += Cat(R"("__metadata__":{)", absl::StrJoin(metadata, ",", field), "}");
  uint64_t offset = 0;
  for (const TensorToWrite& tensor : tensors) {
    const std::optional<uint64_t> element = ElementBytes(tensor.dtype);
    if (!element) return Invalid("cannot write dtype ", Quote(tensor.dtype));
    row_bytes.push_back(
        std::reduce(tensor.shape.begin() + 1, tensor.shape.end(), *element, std::multiplies()));
    const uint64_t end = offset + tensor.shape[0] * row_bytes.back();
    header += Cat(header.size() > 1 ? "," : "", JsonString(tensor.name), R"(:{"dtype":")",
                  tensor.dtype, R"(","shape":[)", absl::StrJoin(tensor.shape, ","),
                  R"(],"data_offsets":[)", offset, ",", end, "]}");
    offset = end;
  }
  header += '}';
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const auto size = std::bit_cast<std::array<char, 8>>(uint64_t{header.size()});
  header.insert(0, size.data(), size.size());

  absl::StatusOr<File> file = File::Create(path);
  if (!file.ok()) return file.status();
  absl::Status status = file->Append(std::as_bytes(std::span(header)));
  std::vector<std::string> checksums;
  std::vector<std::byte> block;
  for (size_t t = 0; t < tensors.size(); ++t) {
    const uint64_t rows = tensors[t].shape[0];
    const uint64_t step = BlockRows(row_bytes[t]);
    Checksum checksum(rows, row_bytes[t]);
    for (uint64_t row = 0; row < rows && status.ok(); row += step) {
      block.resize(std::min(step, rows - row) * row_bytes[t]);
      status = tensors[t].fill(row, block);
      if (status.ok()) status = file->Append(block);
      checksum.Add(row / step, block);
    }
    checksums.push_back(checksum.Finish());
  }
  if (status.ok()) status = file->Sync();
  if (!status.ok()) return status;
  return checksums;
}

std::string_view DtypeOf(RowFormat format) {
  constexpr std::array kFloats = {"F32", "F16", "BF16"};
  return ElementBits(format) > 8 ? kFloats.at(static_cast<size_t>(format)) : "U8";
}

}  // namespace sparch
