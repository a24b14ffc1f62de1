#include "tools/model/publish_folder.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <vector>

#include "base/file.h"
#include "base/status.h"
#include "sparse_arch/files/config.h"

namespace sparch::tools {
namespace {

namespace fs = std::filesystem;

// Renames `staging` to `folder`. An existing `folder` may be a mount point or a working directory,
// so the files move into it instead. The config moves last, because it makes the folder a model.
void MoveInto(const fs::path& staging, const fs::path& folder, std::error_code& error) {
  if (staging.parent_path() != folder) return fs::rename(staging, folder, error);
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(staging, error), {})) {
    if (!error && file.filename() != kConfigFile) fs::rename(file, folder / file.filename(), error);
  }
  if (!error) fs::rename(staging / kConfigFile, folder / kConfigFile, error);
  if (!error) fs::remove(staging, error);
}

uint64_t BytesIn(const fs::path& folder) {
  uint64_t bytes = 0;
  std::error_code error;
  for (fs::recursive_directory_iterator file(folder, error), end; !error && file != end;
       file.increment(error))
    bytes += file->is_regular_file(error) ? file->file_size(error) : 0;
  return bytes;
}

}  // namespace

absl::Status PublishFolder(const std::string& path, uint64_t bytes,
                           const std::function<absl::Status(const std::string&)>& write,
                           bool resumable) {
  std::error_code error;
  const auto failure = [&] { return Invalid(Escape(path), ": ", error.message()); };
  const fs::path folder = (fs::absolute(path, error) / "").lexically_normal().parent_path();
  const bool exists = fs::exists(folder, error);
  const fs::path staging =
      (exists ? folder : folder.parent_path()) /
      Cat(".sparch-staging-", resumable ? folder.filename().string() : Cat(getpid()));
  const auto is_staging = [&](const fs::path& entry) { return entry == staging; };
  if (exists && !(fs::is_directory(folder, error) &&
                  std::ranges::all_of(fs::directory_iterator(folder, error), is_staging))) {
    return absl::AlreadyExistsError(Cat(Escape(path), " exists, and is not an empty folder"));
  }
  if (fs::create_directories(staging, error); error) return failure();
  const absl::StatusOr<File> held = File::OpenFolder(staging);
  if (!held.ok()) return held.status();
  if (!held->TryLock()) return absl::AbortedError(Cat("another process is writing ", Escape(path)));

  absl::Status status;
  if (const uint64_t room = fs::space(staging, error).available + BytesIn(staging); room < bytes) {
    status = absl::ResourceExhaustedError(Cat(Escape(path), " needs ", FormatBytes(bytes),
                                              ", but the disk has ", FormatBytes(room), " free"));
  } else {
    status = write(staging);
  }
  if (status.ok()) status = held->Sync();
  if (status.ok()) {
    MoveInto(staging, folder, error);
    return error ? failure() : SyncFolder(staging.parent_path());
  }
  if (resumable && !fs::is_empty(staging, error))
    return {status.code(),
            Cat(status.message(), "; the same command resumes from ", Escape(staging.string()))};
  fs::remove_all(staging, error);
  return status;
}

}  // namespace sparch::tools
