// Implements PublishUpdate, which update_log.h declares.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"
#include "sparse_arch/updates/log_files.h"
#include "sparse_arch/updates/update_log.h"

namespace sparch {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDraftPrefix = ".draft-";

// Removes the temporary files that killed publishers have left.
void RemoveOldDrafts(const std::string& folder) {
  ListLog(folder, [](const fs::path& path) {
    std::error_code error;
    if (path.filename().string().starts_with(kDraftPrefix) &&
        fs::last_write_time(path, error) <
            fs::file_time_type::clock::now() - std::chrono::hours(1)) {
      fs::remove(path, error);
    }
  }).IgnoreError();
}

int64_t Milliseconds(const timespec& time) { return time.tv_sec * 1000 + time.tv_nsec / 1'000'000; }

// Checks an update's header, which shows whether it is cut short. It reads the rest only if the
// file has changed at or after `since_ms`.
absl::Status CheckPublished(const ModelFolder& folder, const std::string& base, int64_t sequence,
                            int64_t since_ms) {
  UpdateStamp stamp;
  const absl::StatusOr<File> file = OpenPublished(folder, base, sequence, stamp);
  absl::Status status = file.status();
  struct stat info{};
  if (file.ok() && (stat(UpdatePath(folder, sequence).c_str(), &info) != 0 ||
                    Milliseconds(info.st_ctim) >= since_ms))
    status = ReadUpdate(*file, folder).status();
  return status.ok() ? status : CannotPublishAfter(folder, sequence, status);
}

// Returns the last sequence number. Fails if a new replica would stop before that update.
absl::StatusOr<int64_t> CheckLog(const ModelFolder& folder, const std::string& base) {
  absl::StatusOr<int64_t> last = LastUpdate(folder.path);
  if (!last.ok() || *last == 0) return last;
  // The previous publisher checked the log after it wrote its update, so older files need not be
  // read again. In a copy of the log, only the stamp still tells when that was.
  UpdateStamp stamp;
  struct stat info{};
  int64_t checked_ms = INT64_MAX;
  if (OpenPublished(folder, base, *last, stamp).ok() &&
      stat(UpdatePath(folder, *last).c_str(), &info) == 0)
    checked_ms = std::min(stamp.published_ms, Milliseconds(info.st_mtim));
  for (int64_t sequence = 1; sequence <= *last; ++sequence) {
    absl::Status status = CheckPublished(folder, base, sequence, sequence < *last ? checked_ms : 0);
    if (!status.ok()) return status;
  }
  return last;
}

// Gives the file `from` the name `to`, or returns ALREADY_EXISTS if another file has that name.
absl::Status LinkExclusive(const std::string& from, const std::string& to) {
  struct stat ours{};
  if (stat(from.c_str(), &ours) != 0) return ErrnoError(Escape(from));
  if (link(from.c_str(), to.c_str()) == 0) return absl::OkStatus();
  const int code = errno;
  const std::string reason = Cat(Escape(to), ": ", std::generic_category().message(code));
  // Some file systems lack link, and others renameat2.
  if (code != EEXIST &&
      renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE) == 0)
    return absl::OkStatus();

  // If NFS loses the reply, it sends the call again and reports failure although it succeeded.
  if (struct stat found{}; stat(to.c_str(), &found) == 0)
    return found.st_ino == ours.st_ino ? absl::OkStatus() : absl::AlreadyExistsError(reason);
  if (errno != ENOENT || code == EEXIST || code == EIO || code == ETIMEDOUT)
    return absl::UnavailableError(Cat(reason, "; the update may have been published"));
  if (code == ENOSPC || code == EDQUOT) return absl::ResourceExhaustedError(reason);
  return absl::FailedPreconditionError(
      Cat(reason, "; publishing needs a file system with hard links or an exclusive rename"));
}

// Links `draft` under the first free number, and returns that.
absl::StatusOr<int64_t> LinkAtEnd(const ModelFolder& folder, const std::string& base,
                                  const std::string& draft) {
  const absl::StatusOr<int64_t> last = CheckLog(folder, base);
  if (!last.ok()) return last.status();
  // This does not list the log again, because a network file system may cache the listing.
  for (int64_t sequence = *last + 1;; ++sequence) {
    absl::Status status = LinkExclusive(draft, UpdatePath(folder, sequence));
    if (status.ok()) return sequence;
    if (absl::IsAlreadyExists(status)) status = CheckPublished(folder, base, sequence, 0);
    if (!status.ok()) return status;
  }
}

}  // namespace

absl::StatusOr<int64_t> PublishUpdate(const ModelFolder& folder, const std::string& base,
                                      const Update& update, int64_t only_as) {
  const std::string log = LogFolder(folder.path);
  if (mkdir(log.c_str(), 0777) != 0 && errno != EEXIST) return ErrnoError(Escape(log));
  std::random_device random;
  const std::string draft = Cat(log, "/", kDraftPrefix, random(), "-", random());
  const absl::Cleanup remove_draft = [&] { unlink(draft.c_str()); };
  if (only_as % 1024 == 0) RemoveOldDrafts(folder.path);
  absl::Status status = WriteUpdate(draft, folder.schema, base, update);
  if (status.ok() && only_as != 0) status = LinkExclusive(draft, UpdatePath(folder, only_as));
  if (!status.ok()) return status;
  absl::StatusOr<int64_t> sequence = only_as != 0 ? only_as : LinkAtEnd(folder, base, draft);
  if (!sequence.ok()) return sequence;

  // Sync the parent too, because the publisher that created updates/ may have been killed first.
  status = SyncFolder(log);
  if (status.ok()) status = SyncFolder(folder.path);
  if (status.ok()) return sequence;
  return absl::UnavailableError(
      Cat("update ", *sequence, " is published, but may not be on the disk: ", status.message()));
}

}  // namespace sparch
