#include "sparse_arch/model/load_head.h"

#include "base/status.h"
#include "sparse_arch/files/config.h"
#include "sparse_arch/files/tensor_finder.h"
#include "sparse_arch/head/id_graph.h"

namespace sparch {
namespace {

// `Bound` is Head or IdGraph.
template <typename Bound>
absl::Status LoadGraph(ModelFolder& folder, const char* kind, const v1::HeadConfig& config,
                       const std::string& provider, std::shared_ptr<const Bound>& bound) {
  if (bound != nullptr) return absl::OkStatus();
  const absl::StatusOr<std::string> bytes = ReadGraphFile(folder, config);
  auto graph = bytes.ok() ? Graph::Load(std::as_bytes(std::span(*bytes)), folder.path, provider)
                          : bytes.status();
  const auto loaded = graph.ok() ? Bound::Bind(*std::move(graph), folder.schema) : graph.status();
  if (!loaded.ok()) {
    return At(loaded.status(), Escape(PathInside(folder.path, kConfigFile).value_or(folder.path)),
              ": ", kind, " ", Quote(config.file()));
  }
  bound = *loaded;
  folder.head_bytes += bytes->size();
  return absl::OkStatus();
}

}  // namespace

absl::Status LoadHead(ModelFolder& folder, ModelFolder::Use use) {
  const v1::ModelConfig& config = folder.config;
  absl::Status status;
  if (config.has_id_graph())
    status = LoadGraph(folder, "id graph", config.id_graph(), /*provider=*/"", folder.id_graph);
  if (!status.ok() || !config.has_head() || folder.head != nullptr) return status;
  if (use == ModelFolder::kServing) folder.head_provider = config.head().provider();
  return LoadGraph(folder, "head", config.head(), folder.head_provider, folder.head);
}

absl::StatusOr<ModelFolder> ModelFolder::Open(const std::string& path, Use use) {
  absl::StatusOr<ModelFolder> folder = ParseModelFolder(path);
  if (auto status = folder.ok() ? LoadHead(*folder, use) : folder.status(); !status.ok())
    return status;
  return folder;
}

}  // namespace sparch
