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

// Compares folders by identity. Canonical paths would not do: /proc/PID/root reads as a link to
// "/", but leads to the files of another container.
bool IsInside(const fs::path& folder, fs::path file) {
  constexpr int kMaxLinks = 40;
  std::error_code error;
  for (int links = 0; fs::is_symlink(file, error); ++links) {
    if (links == kMaxLinks) return false;
    file = file.parent_path() / fs::read_symlink(file, error);
  }
  for (fs::path parent = file.parent_path(); !fs::equivalent(parent, folder, error);
       parent /= "..") {
    if (error || fs::equivalent(parent, parent / "..", error)) return false;
  }
  return true;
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
  const fs::file_status status = fs::status(path, error);
  if (error) return absl::NotFoundError(Cat(Escape(path.string()), ": ", error.message()));
  if (!IsInside(folder, path))
    return Invalid(Escape(path.string()), " is a link that leaves the model folder");
  if (!fs::is_regular_file(status)) return Invalid(Escape(path.string()), ": not a regular file");
  return path.string();
}

absl::StatusOr<std::string> ReadConfigText(const std::string& folder) {
  constexpr size_t kMaxConfigBytes = size_t{16} << 20;
  const absl::StatusOr<std::string> path = PathInside(folder, kConfigFile);
  return path.ok() ? ReadText(*path, kMaxConfigBytes) : path;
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
