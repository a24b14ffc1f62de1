#include "sparse_arch/files/tensor_finder.h"

#include <algorithm>
#include <filesystem>

#include "base/status.h"
#include "sparse_arch/files/config.h"
#include "sparse_arch/files/table_config.h"

namespace sparch {
namespace {

namespace fs = std::filesystem;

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
  const std::string& name = config.tensor().empty() ? config.name() : config.tensor();
  const absl::StatusOr<Found> found = HasTensor(config) ? Locate(config.file(), name) : Found();
  if (!found.ok() && config.has_store())
    return At(found.status(), "it was imported, so its rows are only in its store");
  if (!found.ok()) return found.status();
  absl::StatusOr<TableInfo> info = DescribeTable(config, found->tensor);
  if (!info.ok()) return info.status();
  const uint64_t offset = found->tensor != nullptr ? found->tensor->offset : 0;
  return TableFile(*std::move(info), found->file, offset, config.checksum());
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
    const absl::StatusOr<std::string> path =
        PathInside(folder_, file.empty() ? kDefaultTableFile : file);
    if (!path.ok()) return path.status();
    absl::StatusOr<File> handle = File::Open(*path);
    absl::StatusOr<TensorIndex> index = handle.ok() ? ReadTensorIndex(*handle) : handle.status();
    if (!index.ok()) return index.status();
    opened = {std::make_shared<File>(*std::move(handle)), *std::move(index)};
  }
  const auto tensor = opened.index.find(name);
  if (tensor == opened.index.end()) {
    return Invalid(opened.file->path(), " has no tensor ", Quote(name), Hint(opened.index, name));
  }
  return Found{opened.file, &tensor->second};
}

}  // namespace sparch
