#include "sparse_arch/files/model_folder.h"

#include <filesystem>
#include <set>

#include "base/status.h"
#include "sparch/memory.h"
#include "sparse_arch/files/config.h"
#include "sparse_arch/files/tensor_finder.h"
#include "sparse_arch/plan/compile_schema.h"

namespace sparch {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxConfigBytes = size_t{16} << 20;
constexpr size_t kMaxGoldenBytes = size_t{1} << 30;
// Protobuf cannot parse a larger message.
constexpr size_t kMaxHeadBytes = INT32_MAX;

absl::StatusOr<std::string> ReadInside(const std::string& folder, const std::string& name,
                                       size_t max_bytes) {
  const absl::StatusOr<std::string> path = PathInside(folder, name);
  if (!path.ok()) return path.status();
  const absl::StatusOr<File> file = File::Open(*path);
  if (!file.ok()) return file.status();
  if (file->size() > max_bytes)
    return Invalid(file->path(), ": larger than ", FormatBytes(max_bytes));
  std::string bytes(file->size(), 0);
  if (auto status = file->ReadAt(0, std::as_writable_bytes(std::span(bytes))); !status.ok())
    return status;
  return bytes;
}

absl::Status AddTable(const v1::TableConfig& config, TensorFinder& finder, ModelFolder& folder) {
  absl::StatusOr<TableFile> file = finder.Find(config);
  if (!file.ok()) return file.status();
  folder.tables.push_back(*std::move(file));
  folder.id_maps.emplace_back();
  if (!config.has_id_map() || config.store().keyed_by_id()) return absl::OkStatus();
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
  const absl::StatusOr<std::string> bytes = ReadInside(folder, name, kMaxGoldenBytes);
  if (!bytes.ok()) return bytes.status();
  const std::string path = Escape(Cat(folder, "/", name));
  const bool parsed = golden.ParseFromString(*bytes);
  if (golden.format_version() > 1) {
    return Invalid(path, ": format_version ", golden.format_version(), " needs a newer sparch");
  }
  if (parsed && golden.format_version() == 1 && !golden.requests().empty()) return absl::OkStatus();
  return absl::DataLossError(Cat(path, ": not a whole file of golden requests"));
}

// Lists the config file, and, if it can be read, the files that it names.
std::set<std::string> ListModelFiles(const std::string& path) {
  std::set<std::string> files = {std::string(kConfigFile)};
  const absl::StatusOr<std::string> file = PathInside(path, kConfigFile);
  const absl::StatusOr<std::string> text = file.ok() ? ReadText(*file, kMaxConfigBytes) : file;
  const absl::StatusOr<v1::ModelConfig> config = text.ok() ? ParseConfig(*text) : text.status();
  if (!config.ok()) return files;
  files.insert({std::string(kDefaultTableFile), config->golden(), config->head().file()});
  for (const v1::TableConfig& table : config->tables()) {
    files.insert({table.file(), table.id_map().ids().file(), table.id_map().rows().file()});
    if (table.store().folder().empty()) continue;
    std::error_code error;
    for (fs::directory_iterator entry(fs::path(path) / table.store().folder(), error), end;
         !error && entry != end; entry.increment(error)) {
      files.insert(Cat(table.store().folder(), "/", entry->path().filename().string()));
    }
  }
  for (const v1::Collection& collection : config->collections()) {
    for (const v1::Lookup& lookup : collection.lookups())
      files.insert(lookup.position_weights().file());
  }
  files.erase("");
  return files;
}

}  // namespace

absl::StatusOr<ModelFolder> ParseModelFolder(const std::string& path) {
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

  ModelFolder folder{path, *config};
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

absl::StatusOr<std::unique_ptr<IdMap>> ModelFolder::LoadIdMap(size_t table) const {
  if (!id_maps[table]) return nullptr;
  const auto& [ids, rows] = *id_maps[table];
  // This memory is not from malloc, which would keep it after it is freed.
  const absl::StatusOr<Memory> memory = AllocatePages(ids.info().bytes() + rows.info().bytes());
  absl::Status status = memory.ok() ? ReadWhole(ids, memory->get()) : memory.status();
  if (status.ok()) status = ReadWhole(rows, memory->get() + ids.info().bytes());
  if (!status.ok()) return At(status, "id_map");
  const std::span both(reinterpret_cast<const int64_t*>(memory->get()),
                       ids.info().rows + rows.info().rows);
  absl::StatusOr<IdMap> map = IdMap::Build(both.first(ids.info().rows), both.last(rows.info().rows),
                                           schema.tables[table].rows);
  if (!map.ok()) return At(map.status(), "id_map");
  return std::make_unique<IdMap>(*std::move(map));
}

absl::StatusOr<std::string> ReadHeadFile(const ModelFolder& folder) {
  const v1::HeadConfig& config = folder.config.head();
  absl::StatusOr<std::string> bytes = ReadInside(folder.path, config.file(), kMaxHeadBytes);
  if (!bytes.ok() || config.checksum().empty()) return bytes;
  const std::string checksum = HashOf(std::as_bytes(std::span(*bytes)));
  if (checksum == config.checksum()) return bytes;
  return absl::DataLossError(
      Cat("the checksum is ", checksum, ", not ", Quote(config.checksum()),
          " as the config says; the file is damaged or from another export"));
}

std::string FolderSignature(const std::string& folder) {
  std::string signature;
  for (const std::string& name : ListModelFiles(folder))
    signature += Cat(name, " ", FileSignature(Cat(folder, "/", name)), "\n");
  return signature;
}

std::string ModelName(const std::string& path) {
  std::error_code error;
  return (fs::absolute(path, error) / "").lexically_normal().parent_path().filename();
}

}  // namespace sparch
