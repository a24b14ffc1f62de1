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

absl::Status List(const std::string& folder, absl::FunctionRef<void(const fs::path&)> see) {
  std::error_code error;
  for (fs::directory_iterator file(LogFolder(folder), error), end; !error && file != end;
       file.increment(error))
    see(file->path());
  if (!error || error == std::errc::no_such_file_or_directory) return absl::OkStatus();
  return absl::UnavailableError(Cat(Escape(LogFolder(folder)), ": ", error.message()));
}

// Those of publishers that were killed.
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

// Fails with ALREADY_EXISTS rather than replace `to`. Each way is missing from some file system.
absl::Status Claim(const std::string& from, const std::string& to) {
  if (link(from.c_str(), to.c_str()) == 0) return absl::OkStatus();
  if (errno != EEXIST &&
      renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE) == 0)
    return absl::OkStatus();
  return ErrnoError(Escape(to));
}

absl::Status CheckBase(const File& file, const UpdateStamp& stamp, const std::string& base) {
  if (stamp.base == base && !stamp.checksum.empty()) return absl::OkStatus();
  if (stamp.checksum.empty())
    return absl::FailedPreconditionError(
        Cat(file.path(), ": it has no stamp of its base model; publish it with `sparch update`"));
  return absl::FailedPreconditionError(
      Cat(file.path(), ": it is for the base model ", Quote(stamp.base), ", but this one is ", base,
          "; if model.pbtxt was edited, restore it byte for byte"));
}

// In order.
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

// What comes after a gap, or after a file that replicas refuse, would be acknowledged and never
// applied.
absl::StatusOr<int64_t> NextNumber(const ModelFolder& folder, const std::string& base) {
  const absl::StatusOr<std::vector<int64_t>> numbers = ListNumbers(folder.path);
  if (!numbers.ok()) return numbers.status();
  if (numbers->empty()) return 1;
  const auto path = [&](int64_t number) { return Cat(folder.path, "/", NameOf(number)); };
  for (int64_t number = 1; number < numbers->back(); ++number) {
    // A listing may miss a file that comes while it is made.
    if (!std::ranges::binary_search(*numbers, number) && FileSignature(path(number)).empty())
      return absl::FailedPreconditionError(
          Cat("no new server would get past the missing ", Escape(path(number))));
  }
  const absl::StatusOr<File> file = File::Open(path(numbers->back()));
  const absl::StatusOr<UpdateStamp> stamp = file.ok() ? ReadUpdateStamp(*file) : file.status();
  absl::Status status = stamp.ok() ? CheckBase(*file, *stamp, base) : stamp.status();
  if (status.ok()) status = ReadUpdate(*file, folder).status();
  if (!status.ok()) return At(status, "no server would get past the last update");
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
    status = Claim(draft, Cat(folder.path, "/", NameOf(sequence)));
  } while (only_as == 0 && absl::IsAlreadyExists(status));
  // Both, because whoever made updates/ may have been killed before it could.
  if (status.ok()) status = SyncFolder(log);
  if (status.ok()) status = SyncFolder(folder.path);
  if (!status.ok()) return status;
  return sequence;
}

absl::Status UpdateLog::CatchUp(Applier apply, int64_t last) {
  if (auto status = CheckHistory(); !status.ok()) return status;
  while (sequence_ < last) {
    const std::string path = Cat(folder_.path, "/", NameOf(sequence_ + 1));
    const std::string signature = FileSignature(path);
    if (signature.empty()) {
      // It may have come while the folder was listed.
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

// If its number were used again, this replica and one that starts later would differ for good.
absl::Status UpdateLog::CheckHistory() {
  const std::string path = Cat(folder_.path, "/", NameOf(sequence_));
  const std::string signature = FileSignature(path);
  if (sequence_ == 0 || signature == applied_signature_) return absl::OkStatus();
  const absl::StatusOr<File> file = File::Open(path);
  const absl::StatusOr<UpdateStamp> stamp = file.ok() ? ReadUpdateStamp(*file) : file.status();
  if (!stamp.ok() || stamp->checksum != stamp_.checksum ||
      stamp->published_ms != stamp_.published_ms) {
    return absl::AbortedError(Cat(
        Escape(path),
        " was removed or replaced after it was applied; put it back, or load the version anew"));
  }
  applied_signature_ = signature;
  return absl::OkStatus();
}

absl::Status UpdateLog::ApplyNext(const std::string& path, Applier apply) {
  if (auto inside = PathInside(folder_.path, NameOf(sequence_ + 1)); !inside.ok())
    return inside.status();
  const absl::StatusOr<File> file = File::Open(path);
  const absl::StatusOr<UpdateStamp> stamp = file.ok() ? ReadUpdateStamp(*file) : file.status();
  if (!stamp.ok()) return stamp.status();
  if (auto status = CheckBase(*file, *stamp, base_); !status.ok()) return status;
  const absl::StatusOr<Update> update = ReadUpdate(*file, folder_);
  if (!update.ok()) return update.status();
  if (auto status = apply(*update, sequence_ + 1); !status.ok()) return At(status, file->path());
  ++sequence_;
  stamp_ = *stamp;
  return absl::OkStatus();
}

absl::Status UpdateLog::CheckForGap() {
  if (const Clock::time_point start = Clock::now(); start >= next_listing_) {
    const absl::StatusOr<int64_t> last = LastUpdate(folder_.path);
    if (!last.ok()) return last.status();
    last_listed_ = *last;
    // A long log takes a hundredth of the time at most.
    next_listing_ = start + (Clock::now() - start) * 100;
  }
  if (last_listed_ <= sequence_) return absl::OkStatus();
  return absl::NotFoundError(
      Cat("update ", sequence_ + 1, " is missing, so those up to ", last_listed_, " wait for it"));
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
