#include "client/cli/publish_folder.h"

#include <unistd.h>

#include <filesystem>
#include <vector>

#include "base/status.h"
#include "sparse_arch/files/config.h"

namespace sparch::cli {
namespace {

namespace fs = std::filesystem;

// Renames `staging` to `folder`. If that exists it may be a mount point or someone's current
// folder, so it stays and the files move, with the config, which makes it a model, last.
void MoveInto(const fs::path& staging, const fs::path& folder, std::error_code& error) {
  if (staging.parent_path() != folder) return fs::rename(staging, folder, error);
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(staging, error), {})) {
    if (!error && file.filename() != kConfigFile) fs::rename(file, folder / file.filename(), error);
  }
  if (!error) fs::rename(staging / kConfigFile, folder / kConfigFile, error);
  if (!error) fs::remove(staging, error);
}

}  // namespace

absl::Status PublishFolder(const std::string& path, uint64_t bytes,
                           const std::function<absl::Status(const std::string&)>& write) {
  std::error_code error;
  const auto failure = [&] { return Invalid(Escape(path), ": ", error.message()); };
  const fs::path folder = (fs::absolute(path, error) / "").lexically_normal().parent_path();
  const bool exists = fs::exists(folder, error);
  if (exists && !(fs::is_directory(folder, error) && fs::is_empty(folder, error))) {
    return absl::AlreadyExistsError(Cat(Escape(path), " exists, and is not an empty folder"));
  }
  const fs::path staging =
      (exists ? folder : folder.parent_path()) / Cat(".sparch-staging-", getpid());
  if (fs::create_directories(staging, error); error) return failure();

  absl::Status status;
  if (const uint64_t room = fs::space(staging, error).available; room < bytes) {
    status = absl::ResourceExhaustedError(Cat(Escape(path), " needs ", FormatBytes(bytes),
                                              ", but the disk has ", FormatBytes(room), " free"));
  } else {
    status = write(staging);
  }
  if (status.ok()) {
    if (MoveInto(staging, folder, error); error) status = failure();
  }
  if (!status.ok()) fs::remove_all(staging, error);
  return status;
}

}  // namespace sparch::cli
