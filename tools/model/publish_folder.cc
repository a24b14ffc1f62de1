#include "tools/model/publish_folder.h"

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <vector>

#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/status.h"
#include "sparse_arch/files/config.h"

namespace sparch::tools {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStagingPrefix = ".sparch-staging-";
// This file in a staging folder names the entries that are moving out of it, one on each line.
constexpr std::string_view kMoveList = ".moving";

std::vector<fs::path> EntriesOf(const fs::path& folder, std::error_code& error) {
  return {fs::directory_iterator(folder, error), fs::directory_iterator()};
}

bool IsStaging(const fs::path& path) {
  return path.filename().string().starts_with(kStagingPrefix);
}

absl::Status FileError(const fs::path& path, const std::error_code& error) {
  if (!error) return absl::OkStatus();
  return absl::FailedPreconditionError(Cat(Escape(path.string()), ": ", error.message()));
}

// If NFS loses the reply, it sends the call again and reports failure although it succeeded.
absl::Status RenameOnce(const fs::path& from, const fs::path& to) {
  struct stat before{};
  struct stat after{};
  if (stat(from.c_str(), &before) != 0) return ErrnoError(Escape(from.string()));
  std::error_code error;
  fs::rename(from, to, error);
  if (error && stat(to.c_str(), &after) == 0 && after.st_ino == before.st_ino) error.clear();
  return FileError(to, error);
}

// Renames `staging` to `folder`. An existing `folder` may be a mount point or a working directory,
// so the files move into it instead. The config moves last, because it makes the folder a model.
absl::Status MoveInto(const fs::path& staging, const fs::path& folder) {
  if (staging.parent_path() != folder) return RenameOnce(staging, folder);
  std::error_code error;
  std::vector<fs::path> files = EntriesOf(staging, error);
  std::erase(files, staging / kConfigFile);
  std::string list;
  for (const fs::path& file : files) list += file.filename().string() + "\n";
  absl::Status status = error ? FileError(staging, error) : WriteText(staging / kMoveList, list);
  if (status.ok()) status = SyncFolder(staging);
  files.push_back(staging / kConfigFile);
  for (const fs::path& file : files) {
    if (status.ok()) status = RenameOnce(file, folder / file.filename());
  }
  if (status.ok()) fs::remove_all(staging, error);
  return status;
}

// Takes back what an unfinished MoveInto has moved.
void UndoMoves(const fs::path& staging) {
  std::error_code ignored;
  const absl::StatusOr<std::string> list = ReadText(staging / kMoveList, SIZE_MAX);
  if (list.ok() && fs::exists(staging / kConfigFile, ignored)) {
    for (const absl::string_view line : absl::StrSplit(*list, '\n', absl::SkipEmpty())) {
      const fs::path name = fs::path(std::string(line)).filename();
      if (!fs::exists(staging / name, ignored))
        fs::rename(staging.parent_path() / name, staging / name, ignored);
    }
  }
  fs::remove(staging / kMoveList, ignored);
}

// The lock lasts until the result is destroyed, or the process ends.
absl::StatusOr<File> LockStaging(const fs::path& staging, const std::string& path) {
  absl::StatusOr<File> held = File::OpenFolder(staging);
  if (!held.ok() || held->TryLock()) return held;
  return absl::AbortedError(Cat("another process is writing ", Escape(path)));
}

// Fails unless `folder` holds only what unfinished attempts have left. It removes all of that but
// `staging`.
absl::Status ClearDestination(const fs::path& folder, const fs::path& staging,
                              const std::string& path) {
  std::error_code error;
  std::vector<File> locks;
  for (const fs::path& entry : EntriesOf(folder, error)) {
    if (!IsStaging(entry)) continue;
    absl::StatusOr<File> held = LockStaging(entry, path);
    if (!held.ok()) return held.status();
    locks.push_back(*std::move(held));
    UndoMoves(entry);
  }
  const std::vector<fs::path> entries = EntriesOf(folder, error);
  if (error || !std::ranges::all_of(entries, IsStaging))
    return absl::AlreadyExistsError(Cat(Escape(path), " exists, and is not an empty folder"));
  for (const fs::path& entry : entries) {
    if (entry != staging && !error) fs::remove_all(entry, error);
  }
  return FileError(path, error);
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
  const fs::path folder = (fs::absolute(path, error) / "").lexically_normal().parent_path();
  const bool exists = fs::exists(folder, error);
  const fs::path staging =
      (exists ? folder : folder.parent_path()) / Cat(kStagingPrefix, folder.filename().string());
  absl::Status status = exists ? ClearDestination(folder, staging, path) : absl::OkStatus();
  if (!status.ok()) return status;
  if (fs::create_directories(staging, error); error) return FileError(path, error);
  const absl::StatusOr<File> held = LockStaging(staging, path);
  if (!held.ok()) return held.status();
  for (const fs::path& left : EntriesOf(staging, error)) {
    if (!resumable && !error) fs::remove_all(left, error);
  }
  if (error) return FileError(staging, error);

  if (const uint64_t room = fs::space(staging, error).available + BytesIn(staging); room < bytes) {
    status = absl::ResourceExhaustedError(Cat(Escape(path), " needs ", FormatBytes(bytes),
                                              ", but the disk has ", FormatBytes(room), " free"));
  } else {
    status = write(staging);
  }
  if (status.ok()) status = held->Sync();
  if (status.ok()) status = MoveInto(staging, folder);
  if (status.ok()) return SyncFolder(staging.parent_path());
  UndoMoves(staging);
  if (resumable && !fs::is_empty(staging, error))
    return {status.code(),
            Cat(status.message(), "; the same command resumes from ", Escape(staging.string()))};
  fs::remove_all(staging, error);
  return status;
}

}  // namespace sparch::tools
