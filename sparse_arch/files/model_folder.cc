#include "sparse_arch/files/model_folder.h"

#include <algorithm>
#include <filesystem>
#include <map>

#include "base/status.h"
#include "sparse_arch/files/config.h"
#include "sparse_arch/files/safetensors.h"
#include "sparse_arch/limits.h"
#include "sparse_arch/plan/compile_schema.h"

namespace sparch {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxConfigBytes = size_t{16} << 20;

// The path of `name`, which must lie in `folder` even after links are followed.
absl::StatusOr<std::string> PathInside(const fs::path& folder, std::string_view name) {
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

// Opens each safetensors file once, however many tables it holds.
class TableFinder {
 public:
  explicit TableFinder(fs::path folder) : folder_(std::move(folder)) {}

  absl::StatusOr<TableFile> Find(const v1::TableConfig& config) {
    const std::string file_name = config.file().empty() ? Cat(kDefaultTableFile) : config.file();
    Opened& opened = opened_[file_name];
    if (opened.file == nullptr) {
      if (auto status = Open(file_name, opened); !status.ok()) return status;
    }
    const std::string& name = config.tensor().empty() ? config.name() : config.tensor();
    const auto tensor = opened.index.find(name);
    if (tensor == opened.index.end()) {
      return Invalid(opened.file->path(), " has no tensor ", Quote(name), Hint(opened.index, name));
    }
    absl::StatusOr<TableInfo> info = DescribeTable(config, tensor->second);
    if (!info.ok()) return info.status();
    return TableFile(*std::move(info), opened.file, tensor->second.offset);
  }

 private:
  struct Opened {
    std::shared_ptr<const File> file;
    TensorIndex index;
  };

  static std::string Hint(const TensorIndex& index, const std::string& name) {
    for (const auto& [other, tensor] : index) {
      if (other.find(name) != std::string::npos) return Cat("; it has ", Quote(other));
    }
    return "";
  }

  absl::Status Open(const std::string& name, Opened& opened) const {
    const absl::StatusOr<std::string> path = PathInside(folder_, name);
    if (!path.ok()) return path.status();
    absl::StatusOr<File> file = File::Open(*path);
    if (!file.ok()) return file.status();
    absl::StatusOr<TensorIndex> index = ReadTensorIndex(*file);
    if (!index.ok()) return index.status();
    opened = {std::make_shared<File>(*std::move(file)), *std::move(index)};
    return absl::OkStatus();
  }

  fs::path folder_;
  std::map<std::string, Opened> opened_;
};

}  // namespace

absl::StatusOr<ModelFolder> ModelFolder::Open(const std::string& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) {
    return absl::NotFoundError(Cat(Quote(path), " is not a model folder",
                                   error ? Cat(": ", error.message()) : ", but a file"));
  }
  const absl::StatusOr<std::string> config_path = PathInside(path, kConfigFile);
  if (!config_path.ok()) return config_path.status();
  const absl::StatusOr<std::string> text = ReadText(*config_path, kMaxConfigBytes);
  if (!text.ok()) return text.status();
  const std::string place = Escape(*config_path);
  const absl::StatusOr<v1::ModelConfig> config = ParseConfig(*text);
  if (!config.ok()) return At(config.status(), place);

  TableFinder finder(path);
  std::vector<TableFile> files;
  std::vector<TableInfo> infos;
  for (const v1::TableConfig& table : config->tables()) {
    if (table.name().empty()) return Invalid(place, ": a table has no name");
    absl::StatusOr<TableFile> file = finder.Find(table);
    if (!file.ok()) return At(file.status(), place, ": table ", Quote(table.name()));
    infos.push_back(files.emplace_back(*std::move(file)).info());
  }
  absl::StatusOr<Schema> schema = CompileSchema(*config, std::move(infos));
  if (!schema.ok()) return At(schema.status(), place);
  return ModelFolder{*std::move(schema), std::move(files)};
}

std::string ModelName(const std::string& path) {
  std::error_code error;
  return (fs::absolute(path, error) / "").lexically_normal().parent_path().filename();
}

}  // namespace sparch
