#include "client/region_pool.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>

#include "base/abstract_socket.h"

namespace sparch::client {
namespace {

using Region = RegionPool::Region;

constexpr size_t kMinRegionBytes = size_t{1} << 20;
// A burst of calls must not keep the server's regions from other clients.
constexpr size_t kMaxIdleRegions = 32;
// A registration may take this long, and after one fails there is none for as long.
constexpr std::chrono::milliseconds kRegistrationTime(1000);

// A server that has gone has closed the connection.
bool IsRegistered(const Region& region) {
  pollfd wait{region.connection.get(), POLLIN, 0};
  return poll(&wait, 1, /*timeout=*/0) == 0;
}

// Returns null if either side lacks the memory or the descriptors.
std::unique_ptr<Region> Register(Descriptor connection, const std::string& secret, size_t size) {
  const Descriptor file(memfd_create("sparch", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file.valid() || ftruncate(file.get(), static_cast<off_t>(size)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0 || !Send(connection, secret, &file).ok())
    return nullptr;
  const absl::StatusOr<SocketMessage> answer = Receive(connection);
  v1::RegisteredRegion registered;
  if (!answer.ok() || !registered.ParseFromString(answer->bytes) || registered.region() == 0)
    return nullptr;
  // The pages then count against this process, and neither side can find them missing.
  if (fallocate(file.get(), 0, 0, static_cast<off_t>(size)) != 0) return nullptr;
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (start == MAP_FAILED) return nullptr;
  return std::make_unique<Region>(std::span(static_cast<std::byte*>(start), size),
                                  std::move(connection), registered.region());
}

}  // namespace

RegionPool::Region::~Region() { munmap(bytes.data(), bytes.size()); }

absl::StatusOr<std::shared_ptr<Region>> RegionPool::Take(
    size_t request_bytes, std::chrono::system_clock::time_point deadline,
    absl::FunctionRef<absl::StatusOr<v1::RegionSocket>()> ask_for_socket) {
  size_t size = std::max(request_bytes, kMinRegionBytes);
  {
    std::unique_ptr<Region> region;  // If it is dropped, that happens after the lock is released.
    const MutexLock lock(mutex_);
    if (!idle_.empty()) {
      region = std::move(idle_.back());
      idle_.pop_back();
      // In a region each output is aligned, which takes a little more room than in a message.
      size = std::max(size, region->reply_bytes + region->reply_bytes / 8);
      if (region->bytes.size() >= size && IsRegistered(*region)) return Lend(std::move(region));
    }
    if (std::chrono::steady_clock::now() < next_registration_) return nullptr;
  }
  const absl::StatusOr<v1::RegionSocket> socket = ask_for_socket();
  if (!socket.ok()) return socket.status();
  using std::chrono::milliseconds;
  const auto left = std::chrono::ceil<milliseconds>(deadline - std::chrono::system_clock::now());
  absl::StatusOr<Descriptor> connection =
      ConnectAbstract(socket->name(), std::clamp(left, milliseconds(1), kRegistrationTime));
  if (absl::IsNotFound(connection.status())) {
    return absl::FailedPreconditionError(
        "shared memory needs a server on this host, and in this network namespace");
  }
  if (connection.ok()) {
    if (auto region = Register(*std::move(connection), socket->secret(), std::bit_ceil(size)))
      return Lend(std::move(region));
  }
  const MutexLock lock(mutex_);
  next_registration_ = std::chrono::steady_clock::now() + kRegistrationTime;
  return nullptr;
}

std::shared_ptr<Region> RegionPool::Lend(std::unique_ptr<Region> region) {
  region->reusable = false;
  return {region.release(), [weak = weak_from_this()](Region* lent) {
            std::unique_ptr<Region> owned(lent);
            const std::shared_ptr<RegionPool> pool = weak.lock();
            if (pool == nullptr || !owned->reusable) return;
            const MutexLock lock(pool->mutex_);
            if (pool->idle_.size() < kMaxIdleRegions) pool->idle_.push_back(std::move(owned));
          }};
}

}  // namespace sparch::client
