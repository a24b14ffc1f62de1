#include "sparse_arch/files/tensor_finder.h"

#include <algorithm>
#include <filesystem>

#include "base/status.h"
#include "sparse_arch/files/config.h"
#include "sparse_arch/limits.h"

namespace sparch {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<RowFormat> FormatOf(const v1::TableConfig& config, const StoredTensor& tensor) {
  const bool stated = config.format() != v1::ROW_FORMAT_UNSPECIFIED;
  if (tensor.dtype == "U8") {
    if (!stated || !config.has_dim()) return Invalid("a uint8 tensor needs \"format\" and \"dim\"");
    return FromProto(config.format());
  }
  const std::map<std::string, v1::RowFormat> floats = {
      {"F32", v1::FP32}, {"F16", v1::FP16}, {"BF16", v1::BF16}};
  const auto own = floats.find(tensor.dtype);
  if (own == floats.end()) {
    return Invalid("its tensor's dtype is ", Quote(tensor.dtype), ", not F32, F16, BF16 or U8");
  }
  if (stated && config.format() != own->second) {
    return Invalid("its format is ", v1::RowFormat_Name(config.format()),
                   ", but its tensor's dtype is ", tensor.dtype);
  }
  return FromProto(own->second);
}

absl::StatusOr<TableInfo> DescribeTable(const v1::TableConfig& config, const StoredTensor& tensor) {
  if (tensor.shape.size() != 2) {
    return Invalid("its tensor has ", tensor.shape.size(), " dimensions, not 2");
  }
  const absl::StatusOr<RowFormat> format = FormatOf(config, tensor);
  if (!format.ok()) return format.status();
  if (tensor.bytes == 0) return Invalid("its tensor is empty");
  const uint64_t dim = config.has_dim() ? config.dim() : tensor.shape[1];
  if (dim == 0 || dim > kMaxColumns) return Invalid("dim ", dim, " is not from 1 to ", kMaxColumns);

  const uint64_t stride = tensor.bytes / tensor.shape[0];
  const std::string& format_name = v1::RowFormat_Name(ToProto(*format));
  if (stride < RowBytes(*format, dim)) {
    return Invalid("dim ", dim, " in ", format_name, " needs ", RowBytes(*format, dim),
                   " bytes a row, but its tensor has ", stride);
  }
  if (stride * 8 % ElementBits(*format) != 0) {
    return Invalid("rows of ", stride, " bytes do not hold whole ", format_name, " elements");
  }
  return TableInfo{config.name(),
                   *format,
                   static_cast<int64_t>(tensor.shape[0]),
                   static_cast<uint32_t>(dim),
                   stride,
                   FromProto(config.out_of_range())};
}

std::string Hint(const TensorIndex& index, const std::string& name) {
  for (const auto& [other, tensor] : index) {
    if (other.find(name) != std::string::npos) return Cat("; it has ", Quote(other));
  }
  return "";
}

}  // namespace

absl::StatusOr<std::string> PathInside(const std::string& folder, std::string_view name) {
  const fs::path relative(name);
  if (!IsPrintable(name)) return Invalid("file ", Quote(name), " is not a printable name");
  if (relative.is_absolute() || std::ranges::find(relative, "..") != relative.end()) {
    return Invalid("file ", Quote(name), " leaves the model folder");
  }
  const fs::path path = folder / relative;
  std::error_code error;
  const fs::path real_folder = fs::canonical(folder, error);
  const fs::path real = error ? fs::path() : fs::canonical(path, error);
  if (error) return absl::NotFoundError(Cat(Escape(path.string()), ": ", error.message()));
  if (std::ranges::mismatch(real_folder, real).in1 != real_folder.end()) {
    return Invalid(Escape(path.string()), " is a link that leaves the model folder");
  }
  if (!fs::is_regular_file(real, error))
    return Invalid(Escape(path.string()), ": not a regular file");
  return path.string();
}

absl::StatusOr<TableFile> TensorFinder::Find(const v1::TableConfig& config) {
  const auto found =
      Locate(config.file(), config.tensor().empty() ? config.name() : config.tensor());
  if (!found.ok()) return found.status();
  absl::StatusOr<TableInfo> info = DescribeTable(config, *found->tensor);
  if (!info.ok()) return info.status();
  info->has_id_map = config.has_id_map();
  if (config.id_map().has_unknown_row()) {
    const int64_t row = info->unknown_row.emplace(config.id_map().unknown_row());
    if (row < 0 || row >= info->rows)
      return Invalid("unknown_row ", row, " is outside its ", info->rows, " rows");
  }
  return TableFile(*std::move(info), found->file, found->tensor->offset, config.checksum());
}

absl::StatusOr<TableFile> TensorFinder::Find(const v1::VectorConfig& config,
                                             std::string_view dtype) {
  if (config.tensor().empty()) return Invalid("\"tensor\" is missing");
  const auto found = Locate(config.file(), config.tensor());
  if (!found.ok()) return found.status();
  const StoredTensor& tensor = *found->tensor;
  if (tensor.dtype != dtype || tensor.shape.size() != 1 || tensor.bytes == 0) {
    return Invalid("tensor ", Quote(config.tensor()), " must be ", dtype,
                   ", one-dimensional and not empty");
  }
  const TableInfo info{config.tensor(), RowFormat::kFp32, static_cast<int64_t>(tensor.shape[0]), 1,
                       tensor.bytes / tensor.shape[0]};
  return TableFile(info, found->file, tensor.offset, config.checksum());
}

absl::StatusOr<TensorFinder::Found> TensorFinder::Locate(const std::string& file,
                                                         const std::string& name) {
  Opened& opened = opened_[file];
  if (opened.file == nullptr) {
    if (auto status = Open(file.empty() ? kDefaultTableFile : file, opened); !status.ok())
      return status;
  }
  const auto tensor = opened.index.find(name);
  if (tensor == opened.index.end()) {
    return Invalid(opened.file->path(), " has no tensor ", Quote(name), Hint(opened.index, name));
  }
  return Found{opened.file, &tensor->second};
}

absl::Status TensorFinder::Open(std::string_view name, Opened& opened) const {
  const absl::StatusOr<std::string> path = PathInside(folder_, name);
  if (!path.ok()) return path.status();
  absl::StatusOr<File> file = File::Open(*path);
  if (!file.ok()) return file.status();
  absl::StatusOr<TensorIndex> index = ReadTensorIndex(*file);
  if (!index.ok()) return index.status();
  opened = {std::make_shared<File>(*std::move(file)), *std::move(index)};
  return absl::OkStatus();
}

}  // namespace sparch
