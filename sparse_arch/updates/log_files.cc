#include "sparse_arch/updates/log_files.h"

#include "base/status.h"
#include "sparse_arch/files/tensor_finder.h"

namespace sparch {
namespace {

std::string UpdateName(int64_t sequence) { return Cat("updates/", sequence, ".safetensors"); }

}  // namespace

std::string LogFolder(const std::string& folder) { return folder + "/updates"; }

std::string UpdatePath(const ModelFolder& folder, int64_t sequence) {
  return Cat(folder.path, "/", UpdateName(sequence));
}

absl::Status ListLog(const std::string& folder,
                     absl::FunctionRef<void(const std::filesystem::path&)> visit) {
  std::error_code error;
  for (std::filesystem::directory_iterator file(LogFolder(folder), error), end;
       !error && file != end; file.increment(error))
    visit(file->path());
  if (!error || error == std::errc::no_such_file_or_directory) return absl::OkStatus();
  return absl::UnavailableError(Cat(Escape(LogFolder(folder)), ": ", error.message()));
}

absl::StatusOr<File> OpenPublished(const ModelFolder& folder, const std::string& base,
                                   int64_t sequence, UpdateStamp& stamp) {
  if (auto inside = PathInside(folder.path, UpdateName(sequence)); !inside.ok())
    return inside.status();
  absl::StatusOr<File> file = File::Open(UpdatePath(folder, sequence));
  const absl::StatusOr<UpdateStamp> read = file.ok() ? ReadUpdateStamp(*file) : file.status();
  if (!read.ok()) return read.status();
  stamp = *read;
  if (stamp.checksum.empty())
    return absl::FailedPreconditionError(
        Cat(file->path(), ": it has no stamp of its base model; publish it with `sparch update`"));
  if (stamp.base == base) return file;
  return absl::FailedPreconditionError(
      Cat(file->path(), ": it is for the base model ", Quote(stamp.base), ", but this one is ",
          base, "; if model.pbtxt was edited, restore it byte for byte"));
}

absl::StatusOr<Update> ReadPublished(const ModelFolder& folder, const std::string& base,
                                     int64_t sequence, UpdateStamp& stamp, Reservation& memory) {
  const absl::StatusOr<File> file = OpenPublished(folder, base, sequence, stamp);
  return file.ok() ? ReadReservedUpdate(*file, folder, memory) : file.status();
}

absl::Status CannotPublishAfter(const ModelFolder& folder, int64_t sequence,
                                const absl::Status& error) {
  if (absl::IsResourceExhausted(error)) return error;
  if (FileSignature(UpdatePath(folder, sequence)).empty()) {
    return absl::FailedPreconditionError(Cat("cannot publish: update ", sequence,
                                             " is missing from ", Escape(LogFolder(folder.path))));
  }
  return absl::FailedPreconditionError(
      Cat("cannot publish: servers would refuse update ", sequence, ": ", error.message()));
}

}  // namespace sparch
