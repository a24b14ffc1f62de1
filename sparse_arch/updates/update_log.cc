#include "sparse_arch/updates/update_log.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "base/status.h"
#include "sparse_arch/files/tensor_finder.h"
#include "sparse_arch/updates/overlay.h"

namespace sparch {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDraftPrefix = ".draft-";

std::string LogFolder(const std::string& folder) { return folder + "/updates"; }
std::string NameOf(int64_t sequence) { return Cat("updates/", sequence, ".safetensors"); }
std::string PathOf(const ModelFolder& folder, int64_t sequence) {
  return Cat(folder.path, "/", NameOf(sequence));
}

absl::Status List(const std::string& folder, absl::FunctionRef<void(const fs::path&)> visit) {
  std::error_code error;
  fs::directory_iterator file(LogFolder(folder), error);
  for (; !error && file != fs::directory_iterator(); file.increment(error)) visit(file->path());
  if (!error || error == std::errc::no_such_file_or_directory) return absl::OkStatus();
  return absl::UnavailableError(Cat(Escape(LogFolder(folder)), ": ", error.message()));
}

// Removes the temporary files that killed publishers have left.
void RemoveOldDrafts(const std::string& folder) {
  List(folder, [](const fs::path& path) {
    std::error_code error;
    if (path.filename().string().starts_with(kDraftPrefix) &&
        fs::last_write_time(path, error) <
            fs::file_time_type::clock::now() - std::chrono::hours(1)) {
      fs::remove(path, error);
    }
  }).IgnoreError();
}

// Returns ALREADY_EXISTS if `to` exists. Some file systems lack link, and others renameat2.
absl::Status LinkExclusive(const std::string& from, const std::string& to) {
  if (link(from.c_str(), to.c_str()) == 0) return absl::OkStatus();
  if (errno != EEXIST &&
      renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE) == 0)
    return absl::OkStatus();
  return ErrnoError(Escape(to));
}

// Reads a published update and its stamp. Fails if it was not published for `base`.
absl::StatusOr<Update> ReadPublished(const ModelFolder& folder, const std::string& base,
                                     int64_t sequence, UpdateStamp& stamp) {
  const absl::StatusOr<File> file = File::Open(PathOf(folder, sequence));
  const absl::StatusOr<UpdateStamp> read = file.ok() ? ReadUpdateStamp(*file) : file.status();
  if (!read.ok()) return read.status();
  stamp = *read;
  if (stamp.checksum.empty())
    return absl::FailedPreconditionError(
        Cat(file->path(), ": it has no stamp of its base model; publish it with `sparch update`"));
  if (stamp.base == base) return ReadUpdate(*file, folder);
  return absl::FailedPreconditionError(
      Cat(file->path(), ": it is for the base model ", Quote(stamp.base), ", but this one is ",
          base, "; if model.pbtxt was edited, restore it byte for byte"));
}

// Returns the sequence numbers in the log, in ascending order.
absl::StatusOr<std::vector<int64_t>> ListNumbers(const std::string& folder) {
  std::vector<int64_t> numbers;
  absl::Status status = List(folder, [&](const fs::path& path) {
    int64_t number = 0;
    if (absl::SimpleAtoi(path.stem().string(), &number) && number > 0 && number < INT64_MAX &&
        path.filename() == Cat(number, ".safetensors"))
      numbers.push_back(number);
  });
  if (!status.ok()) return status;
  std::ranges::sort(numbers);
  return numbers;
}

// Fails if the log has a gap or ends in a bad file, as replicas would never apply a later update.
absl::StatusOr<int64_t> NextNumber(const ModelFolder& folder, const std::string& base) {
  const absl::StatusOr<std::vector<int64_t>> numbers = ListNumbers(folder.path);
  if (!numbers.ok()) return numbers.status();
  if (numbers->empty()) return 1;
  for (int64_t number = 1; number < numbers->back(); ++number) {
    // A directory listing may miss a file that is added meanwhile.
    if (!std::ranges::binary_search(*numbers, number) &&
        FileSignature(PathOf(folder, number)).empty())
      return absl::FailedPreconditionError(Cat(
          "cannot publish: update ", number, " is missing from ", Escape(LogFolder(folder.path))));
  }
  UpdateStamp stamp;
  if (const auto last = ReadPublished(folder, base, numbers->back(), stamp); !last.ok())
    return At(last.status(), "cannot publish: servers would refuse the last update");
  return numbers->back() + 1;
}

}  // namespace

absl::StatusOr<int64_t> LastUpdate(const std::string& folder) {
  const absl::StatusOr<std::vector<int64_t>> numbers = ListNumbers(folder);
  if (!numbers.ok()) return numbers.status();
  return numbers->empty() ? 0 : numbers->back();
}

absl::StatusOr<int64_t> PublishUpdate(const ModelFolder& folder, const std::string& base,
                                      const Update& update, int64_t only_as) {
  const std::string log = LogFolder(folder.path);
  if (mkdir(log.c_str(), 0777) != 0 && errno != EEXIST) return ErrnoError(Escape(log));
  std::random_device random;
  const std::string draft = Cat(log, "/", kDraftPrefix, random(), "-", random());
  const absl::Cleanup remove_draft = [&] { unlink(draft.c_str()); };
  if (only_as % 1024 == 0) RemoveOldDrafts(folder.path);
  absl::Status status = WriteUpdate(draft, folder.schema, base, update);
  if (!status.ok()) return status;

  int64_t sequence = only_as;
  do {
    if (only_as == 0) {
      const absl::StatusOr<int64_t> next = NextNumber(folder, base);
      if (!next.ok()) return next.status();
      sequence = *next;
    }
    status = LinkExclusive(draft, PathOf(folder, sequence));
  } while (only_as == 0 && absl::IsAlreadyExists(status));
  // Sync the parent too, because the publisher that created updates/ may have been killed first.
  if (status.ok()) status = SyncFolder(log);
  if (status.ok()) status = SyncFolder(folder.path);
  if (!status.ok()) return status;
  return sequence;
}

absl::Status UpdateLog::CatchUp(Applier apply, int64_t last) {
  if (auto status = CheckHistory(); !status.ok()) return status;
  while (sequence_ < last) {
    const std::string path = PathOf(folder_, sequence_ + 1);
    const std::string signature = FileSignature(path);
    if (signature.empty()) {
      // The file may have appeared while the folder was being listed.
      if (auto status = CheckForGap(); status.ok() || FileSignature(path).empty()) return status;
      continue;
    }
    if (signature == refused_signature_) return refusal_;
    if (auto status = ApplyNext(path, apply); !status.ok()) {
      if (absl::IsInvalidArgument(status) || absl::IsDataLoss(status)) {
        refused_signature_ = signature;
        refusal_ = status;
      }
      return status;
    }
    applied_signature_ = signature;
  }
  return absl::OkStatus();
}

// If the last applied update were replaced, a new replica would differ from this one forever.
absl::Status UpdateLog::CheckHistory() {
  const std::string path = PathOf(folder_, sequence_);
  const std::string signature = FileSignature(path);
  if (sequence_ == 0 || signature == applied_signature_) return absl::OkStatus();
  const absl::StatusOr<File> file = File::Open(path);
  const absl::StatusOr<UpdateStamp> stamp = file.ok() ? ReadUpdateStamp(*file) : file.status();
  if (!stamp.ok() || stamp->checksum != stamp_.checksum ||
      stamp->published_ms != stamp_.published_ms) {
    return absl::AbortedError(
        Cat(Escape(path),
            " was removed or replaced after it was applied; restore it, or reload the version"));
  }
  applied_signature_ = signature;
  return absl::OkStatus();
}

absl::Status UpdateLog::ApplyNext(const std::string& path, Applier apply) {
  if (auto inside = PathInside(folder_.path, NameOf(sequence_ + 1)); !inside.ok())
    return inside.status();
  UpdateStamp stamp;
  const absl::StatusOr<Update> update = ReadPublished(folder_, base_, sequence_ + 1, stamp);
  if (!update.ok()) return update.status();
  if (auto status = apply(*update, sequence_ + 1); !status.ok()) return At(status, Escape(path));
  ++sequence_;
  stamp_ = stamp;
  return absl::OkStatus();
}

absl::Status UpdateLog::CheckForGap() {
  if (const Clock::time_point start = Clock::now(); start >= next_listing_) {
    const absl::StatusOr<int64_t> last = LastUpdate(folder_.path);
    if (!last.ok()) return last.status();
    last_listed_ = *last;
    // Spend at most 1% of the time listing a long log.
    next_listing_ = start + (Clock::now() - start) * 100;
  }
  if (last_listed_ <= sequence_) return absl::OkStatus();
  return absl::NotFoundError(Cat("update ", sequence_ + 1, " is missing, so updates up to ",
                                 last_listed_, " cannot be applied"));
}

absl::StatusOr<int64_t> ReplayUpdates(const ModelFolder& folder, UpdateLog::Applier apply,
                                      int64_t last) {
  absl::StatusOr<int64_t> listed = LastUpdate(folder.path);
  if (!listed.ok() || *listed == 0) return listed;
  const absl::StatusOr<std::string> base = BaseFingerprint(folder);
  if (!base.ok()) return base.status();
  UpdateLog log(folder, *base);
  if (auto status = log.CatchUp(apply, std::min(last, *listed)); !status.ok()) return status;
  return log.sequence();
}

absl::StatusOr<int64_t> ReplayUpdates(const ModelFolder& folder, Overlay& overlay, int64_t last) {
  const auto add = [&](const Update& update, int64_t /*sequence*/) {
    overlay.Add(update);
    return absl::OkStatus();
  };
  return ReplayUpdates(folder, add, last);
}

}  // namespace sparch
