#include "server/oip/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/status.h"
#include "base/transfer_all.h"
#include "sparse_arch/plan/plan.h"

namespace sparch::server {
namespace {

std::string Label(std::string_view name) { return Cat("shared memory region ", Quote(name)); }

absl::Status ShrunkError() {
  return Invalid("the shared memory object has shrunk since it was registered");
}

// `move` is pread or pwrite.
template <typename Byte, typename Move>
absl::Status TransferAll(Move move, int fd, uint64_t offset, std::span<Byte> bytes) {
  const ssize_t count = sparch::TransferAll(move, fd, offset, bytes);
  if (count < 0) return ErrnoError("the shared memory object");
  return count == std::ssize(bytes) ? absl::OkStatus() : ShrunkError();
}

}  // namespace

SharedMemory::Region::~Region() { close(fd_); }

absl::Status SharedMemory::Region::CheckRange(uint64_t offset, uint64_t size) const {
  if (offset <= description_.size && size <= description_.size - offset) return absl::OkStatus();
  return Invalid(size, " bytes at offset ", offset, " are outside ", Label(description_.name),
                 ", which has ", description_.size);
}

absl::Status SharedMemory::Region::Read(uint64_t offset, std::span<std::byte> out) const {
  const absl::Status status = TransferAll(pread, fd_, description_.offset + offset, out);
  return status.ok() ? status : At(status, Label(description_.name));
}

absl::Status SharedMemory::Region::Write(uint64_t offset, std::span<const std::byte> bytes) const {
  // A write past the end of an object that has shrunk would make it grow again.
  struct stat info{};
  const bool shrunk = fstat(fd_, &info) == 0 &&
                      std::cmp_less(info.st_size, description_.offset + offset + bytes.size());
  const absl::Status status =
      shrunk ? ShrunkError() : TransferAll(pwrite, fd_, description_.offset + offset, bytes);
  return status.ok() ? status : At(status, Label(description_.name));
}

absl::Status SharedMemory::Register(const Description& description) {
  absl::Status status = CheckName("region", description.name);
  status.Update(CheckName("shared memory key", description.key));
  if (!status.ok()) return status;
  const int fd = shm_open(description.key.c_str(), O_RDWR | O_NONBLOCK, 0);
  if (fd < 0) return ErrnoError(Cat("cannot open shared memory ", Quote(description.key)));
  auto region = std::make_shared<const Region>(description, fd);
  struct stat info{};
  if (fstat(fd, &info) != 0 || !S_ISREG(info.st_mode))
    return Invalid(Quote(description.key), " is not a shared memory object");
  const auto size = static_cast<uint64_t>(info.st_size);
  if (description.offset > size || description.size > size - description.offset) {
    return Invalid(Label(description.name), ": ", description.size, " bytes at offset ",
                   description.offset, " are outside ", Quote(description.key), ", which has ",
                   size);
  }

  const MutexLock lock(mutex_);
  if (regions_.size() == kMaxRegions)
    return absl::ResourceExhaustedError(Cat(kMaxRegions, " regions are registered already"));
  if (regions_.emplace(description.name, std::move(region)).second) return absl::OkStatus();
  return absl::AlreadyExistsError(Cat(Label(description.name), " is registered already"));
}

void SharedMemory::Unregister(const std::string& name) {
  const MutexLock lock(mutex_);
  std::erase_if(regions_, [&](const auto& entry) { return name.empty() || entry.first == name; });
}

absl::StatusOr<std::shared_ptr<const SharedMemory::Region>> SharedMemory::Find(
    std::string_view name) const {
  const MutexLock lock(mutex_);
  const auto found = regions_.find(name);
  if (found == regions_.end()) return absl::NotFoundError(Cat(Label(name), " is not registered"));
  return found->second;
}

std::vector<SharedMemory::Description> SharedMemory::List() const {
  const MutexLock lock(mutex_);
  std::vector<Description> descriptions;
  descriptions.reserve(regions_.size());
  for (const auto& [name, region] : regions_) descriptions.push_back(region->description());
  return descriptions;
}

}  // namespace sparch::server
