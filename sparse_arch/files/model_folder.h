#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sparch/v1/golden.pb.h"
#include "sparch/v1/model_config.pb.h"
#include "sparse_arch/files/table_file.h"
#include "sparse_arch/plan/schema.h"
#include "sparse_arch/tables/id_map.h"

namespace sparch {

struct Head;

// A model folder, with everything checked that can be without reading a row.
struct ModelFolder {
  // For tools that only work on its files, a head is put on the CPU whatever its provider.
  enum Use : uint8_t { kFiles, kServing };
  static absl::StatusOr<ModelFolder> Open(const std::string& path, Use use = kFiles);

  // Null if the table has none, or its store takes the place of it.
  absl::StatusOr<std::unique_ptr<IdMap>> LoadIdMap(size_t table) const;

  struct IdMapFiles {
    TableFile ids;
    TableFile rows;
  };

  std::string path;
  v1::ModelConfig config;
  Schema schema;
  // These two are in the order of schema.tables.
  std::vector<TableFile> tables;
  std::vector<std::optional<IdMapFiles>> id_maps;
  std::map<std::string, TableFile> position_weights;  // by TensorId
  v1::GoldenRequests golden;                          // perhaps none
  std::shared_ptr<const Head> head;                   // or null
  size_t head_bytes = 0;
  std::string head_provider;
};

// The bytes of its head, checked against any checksum.
absl::StatusOr<std::string> ReadHeadFile(const ModelFolder& folder);

// Changes whenever the config in `folder`, or a file that it names, is added, removed or written.
std::string FolderSignature(const std::string& folder);

// The name that the model in `path` goes by: the folder's own.
std::string ModelName(const std::string& path);

}  // namespace sparch
