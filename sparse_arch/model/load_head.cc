#include "sparse_arch/model/load_head.h"

#include "base/status.h"
#include "sparse_arch/files/config.h"
#include "sparse_arch/files/tensor_finder.h"
#include "sparse_arch/head/head.h"

namespace sparch {
namespace {

absl::Status ReadAndBindHead(ModelFolder& folder) {
  const absl::StatusOr<std::string> bytes = ReadHeadFile(folder);
  if (!bytes.ok()) return bytes.status();
  auto graph = Graph::Load(std::as_bytes(std::span(*bytes)), folder.path, folder.head_provider);
  if (!graph.ok()) return graph.status();
  const auto head = Head::Bind(*std::move(graph), folder.schema);
  if (head.ok()) folder.head = *head;
  folder.head_bytes = bytes->size();
  return head.status();
}

}  // namespace

absl::Status LoadHead(ModelFolder& folder, ModelFolder::Use use) {
  if (!folder.config.has_head() || folder.head != nullptr) return absl::OkStatus();
  if (use == ModelFolder::kServing) folder.head_provider = folder.config.head().provider();
  absl::Status status = ReadAndBindHead(folder);
  if (status.ok()) return status;
  return At(status, Escape(PathInside(folder.path, kConfigFile).value_or(folder.path)), ": head ",
            Quote(folder.config.head().file()));
}

absl::StatusOr<ModelFolder> ModelFolder::Open(const std::string& path, Use use) {
  absl::StatusOr<ModelFolder> folder = ParseModelFolder(path);
  if (auto status = folder.ok() ? LoadHead(*folder, use) : folder.status(); !status.ok())
    return status;
  return folder;
}

}  // namespace sparch
