#include "sparse_arch/files/model_folder.h"

#include <filesystem>

#include "base/status.h"
#include "sparse_arch/files/config.h"
#include "sparse_arch/files/tensor_finder.h"
#include "sparse_arch/plan/compile_schema.h"

namespace sparch {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxConfigBytes = size_t{16} << 20;
constexpr size_t kMaxGoldenBytes = size_t{1} << 30;

absl::Status AddTable(const v1::TableConfig& config, TensorFinder& finder, ModelFolder& folder) {
  absl::StatusOr<TableFile> file = finder.Find(config);
  if (!file.ok()) return file.status();
  folder.tables.push_back(*std::move(file));
  folder.id_maps.emplace_back();
  if (!config.has_id_map()) return absl::OkStatus();
  const absl::StatusOr<TableFile> ids = finder.Find(config.id_map().ids(), "I64");
  if (!ids.ok()) return At(ids.status(), "id_map ids");
  const absl::StatusOr<TableFile> rows = finder.Find(config.id_map().rows(), "I64");
  if (!rows.ok()) return At(rows.status(), "id_map rows");
  folder.id_maps.back() = {*ids, *rows};
  return absl::OkStatus();
}

absl::Status FindTensors(const std::string& path, ModelFolder& folder) {
  TensorFinder finder(path);
  for (const v1::TableConfig& table : folder.config.tables()) {
    if (table.name().empty()) return Invalid("a table has no name");
    if (auto status = AddTable(table, finder, folder); !status.ok())
      return At(status, "table ", Quote(table.name()));
  }
  for (const v1::Collection& collection : folder.config.collections()) {
    for (const v1::Lookup& lookup : collection.lookups()) {
      if (!lookup.has_position_weights()) continue;
      const absl::StatusOr<TableFile> file = finder.Find(lookup.position_weights(), "F32");
      if (!file.ok())
        return At(file.status(), "feature ", Quote(lookup.feature()), ": position_weights");
      folder.position_weights.emplace(TensorId(lookup.position_weights()), *file);
    }
  }
  return absl::OkStatus();
}

absl::Status ReadGolden(const std::string& folder, const std::string& name,
                        v1::GoldenRequests& golden) {
  const absl::StatusOr<std::string> path = PathInside(folder, name);
  if (!path.ok()) return path.status();
  const absl::StatusOr<File> file = File::Open(*path);
  if (!file.ok()) return file.status();
  if (file->size() > kMaxGoldenBytes)
    return Invalid(file->path(), ": larger than ", FormatBytes(kMaxGoldenBytes));
  std::string bytes(file->size(), 0);
  if (auto status = file->ReadAt(0, std::as_writable_bytes(std::span(bytes))); !status.ok())
    return status;
  const bool parsed = golden.ParseFromString(bytes);
  if (golden.format_version() > 1) {
    return Invalid(file->path(), ": format_version ", golden.format_version(),
                   " needs a newer sparch");
  }
  if (parsed && golden.format_version() == 1 && !golden.requests().empty()) return absl::OkStatus();
  return absl::DataLossError(Cat(file->path(), ": not a whole file of golden requests"));
}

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

  ModelFolder folder{*config};
  if (auto status = FindTensors(path, folder); !status.ok()) return At(status, place);
  std::vector<TableInfo> infos;
  infos.reserve(folder.tables.size());
  for (const TableFile& file : folder.tables) infos.push_back(file.info());
  absl::StatusOr<Schema> schema = CompileSchema(*config, std::move(infos));
  if (!schema.ok()) return At(schema.status(), place);
  folder.schema = *std::move(schema);
  folder.schema.fingerprint = HashOf(std::as_bytes(std::span(*text)));
  if (!config->golden().empty()) {
    if (auto status = ReadGolden(path, config->golden(), folder.golden); !status.ok())
      return status;
  }
  return folder;
}

std::string ModelName(const std::string& path) {
  std::error_code error;
  return (fs::absolute(path, error) / "").lexically_normal().parent_path().filename();
}

}  // namespace sparch
