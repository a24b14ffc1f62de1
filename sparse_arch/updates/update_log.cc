#include "sparse_arch/updates/update_log.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "base/status.h"
#include "sparse_arch/memory/out_of_memory.h"
#include "sparse_arch/updates/log_files.h"
#include "sparse_arch/updates/overlay.h"
#include "sparse_arch/updates/update_memory.h"

namespace sparch {
namespace {

size_t HashSignature(const std::string& signature) { return std::hash<std::string>()(signature); }

}  // namespace

absl::StatusOr<int64_t> LastUpdate(const std::string& folder) {
  int64_t last = 0;
  absl::Status status = ListLog(folder, [&](const std::filesystem::path& path) {
    int64_t number = 0;
    if (absl::SimpleAtoi(path.stem().string(), &number) && number < INT64_MAX &&
        path.filename() == Cat(number, ".safetensors"))
      last = std::max(last, number);
  });
  if (!status.ok()) return status;
  return last;
}

absl::Status UpdateLog::CatchUp(Applier apply, int64_t last) {
  if (auto status = CheckHistory(); !status.ok()) return status;
  while (sequence_ < last) {
    const std::string path = UpdatePath(folder_, sequence_ + 1);
    const std::string signature = FileSignature(path);
    if (signature.empty()) {
      // The file may have appeared while the folder was being listed.
      if (auto status = CheckForGap(); status.ok() || FileSignature(path).empty()) return status;
      continue;
    }
    const Clock::time_point start = Clock::now();
    if (signature == refused_signature_ && start < refused_until_) return refusal_;
    absl::Status status = CatchOutOfMemory([&] { return ApplyNext(signature, apply); });
    if (status.ok()) continue;
    // A large update may find no room only after it has been read. Retrying it then takes a fifth
    // of the time at most.
    const Clock::duration took = Clock::now() - start;
    const bool is_bad = absl::IsInvalidArgument(status) || absl::IsDataLoss(status);
    if (is_bad || (absl::IsResourceExhausted(status) && took > std::chrono::milliseconds(100))) {
      refused_signature_ = signature;
      refused_until_ = is_bad ? Clock::time_point::max() : start + 5 * took;
      refusal_ = status;
    }
    return status;
  }
  return absl::OkStatus();
}

absl::Status UpdateLog::CheckApplied() {
  for (size_t left = std::min<size_t>(signatures_.size(), 32); left > 0; --left) {
    const auto number = static_cast<int64_t>(next_check_ + 1);
    const size_t signature = HashSignature(FileSignature(UpdatePath(folder_, number)));
    if (signature != signatures_[next_check_]) {
      UpdateMemory memory(memory_limit_, MemoryUse::kUpdates);
      UpdateStamp stamp;
      absl::Status status = ReadPublished(folder_, base_, number, stamp, memory).status();
      if (!status.ok()) return CannotPublishAfter(folder_, number, status);
      signatures_[next_check_] = signature;
    }
    next_check_ = (next_check_ + 1) % signatures_.size();
  }
  return absl::OkStatus();
}

// If the last applied update were replaced, a new replica would differ from this one forever.
absl::Status UpdateLog::CheckHistory() {
  const std::string path = UpdatePath(folder_, sequence_);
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

absl::Status UpdateLog::ApplyNext(std::string signature, Applier apply) {
  const int64_t next = sequence_ + 1;
  // This makes room first, so that nothing can fail once the update is applied.
  if (signatures_.size() == signatures_.capacity()) signatures_.reserve(2 * signatures_.size() + 1);
  UpdateMemory memory(memory_limit_, MemoryUse::kUpdates);
  UpdateStamp stamp;
  const absl::StatusOr<Update> update = ReadPublished(folder_, base_, next, stamp, memory);
  if (!update.ok()) return update.status();
  if (auto status = apply(*update, next); !status.ok())
    return At(status, Escape(UpdatePath(folder_, next)));
  sequence_ = next;
  stamp_ = std::move(stamp);
  signatures_.push_back(HashSignature(signature));
  applied_signature_ = std::move(signature);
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
