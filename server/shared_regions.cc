#include "server/shared_regions.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <cstring>
#include <random>

#include "absl/strings/str_format.h"
#include "base/abstract_socket.h"
#include "base/status.h"
#include "server/log.h"
#include "sparch/v1/inference.pb.h"

namespace sparch::server {
namespace {

uint64_t RandomBits() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>(1)(device);
}

std::string RandomText() { return absl::StrFormat("%016x%016x", RandomBits(), RandomBits()); }

class MappedRegion final : public Lease::Buffer {
 public:
  MappedRegion(std::span<std::byte> bytes, Reservation reservation)
      : Buffer(bytes), reservation_(std::move(reservation)) {}

 private:
  void Release() override {
    munmap(bytes().data(), bytes().size());
    delete this;
  }

  Reservation reservation_;
};

// Touching a mapping kills the process if the file has shrunk, or if a pool of huge pages is empty.
absl::StatusOr<size_t> SizeOfSealedMemory(const Descriptor& file) {
  const int seals = fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0)
    return Invalid("a region must be a memfd that has the seal F_SEAL_SHRINK");
  struct statfs system{};
  if (fstatfs(file.get(), &system) != 0 || system.f_type != TMPFS_MAGIC)
    return Invalid("a region must not be made with MFD_HUGETLB");
  struct stat info{};
  if (fstat(file.get(), &info) != 0) return ErrnoError("the region");
  return static_cast<size_t>(info.st_size);
}

}  // namespace

int RegionStream::Read(void* buffer, int size) {
  const std::byte* start = rest_.data();
  size = Skip(size);
  std::memcpy(buffer, start, size);
  return size;
}

int RegionStream::Skip(int count) {
  const size_t size = std::min<size_t>(count, rest_.size());
  rest_ = rest_.subspan(size);
  return static_cast<int>(size);
}

absl::StatusOr<std::unique_ptr<SharedRegions>> SharedRegions::Start(const RequestMemory& memory,
                                                                    size_t max_request_bytes) {
  std::string name = "sparch-" + RandomText();
  absl::StatusOr<Descriptor> listener = ListenAbstract(name);
  if (!listener.ok()) return listener.status();
  return std::unique_ptr<SharedRegions>(
      new SharedRegions(memory, max_request_bytes, std::move(name), *std::move(listener)));
}

SharedRegions::SharedRegions(const RequestMemory& memory, size_t max_request_bytes,
                             std::string socket_name, Descriptor listener)
    : memory_(memory),
      max_request_bytes_(max_request_bytes),
      socket_name_(std::move(socket_name)),
      secret_(RandomText()),
      listener_(std::move(listener)),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

SharedRegions::~SharedRegions() {
  thread_.request_stop();
  shutdown(listener_.get(), SHUT_RDWR);  // This wakes the thread.
}

absl::StatusOr<Lease> SharedRegions::Find(uint64_t region, uint64_t request_bytes) const {
  if (request_bytes > max_request_bytes_) {
    return Invalid("the request has ", OverLimit(request_bytes, max_request_bytes_),
                   " (--max-request-bytes)");
  }
  const MutexLock lock(mutex_);
  const auto found = regions_.find(region);
  if (found == regions_.end()) {
    return absl::UnavailableError(
        "the shared memory region is not registered here; a target must stand for one server");
  }
  const size_t size = found->second.bytes().size();
  if (request_bytes > size)
    return Invalid("a request of ", request_bytes, " bytes does not fit a region of ", size);
  return found->second;
}

void SharedRegions::Run(const std::stop_token& stop) {
  std::vector<pollfd> waits;
  while (!stop.stop_requested()) {
    waits.assign({{listener_.get(), POLLIN, 0}});
    for (const Connection& connection : connections_)
      waits.push_back({connection.socket.get(), POLLIN, 0});
    poll(waits.data(), waits.size(), /*timeout=*/1000);
    auto wait = waits.begin();
    connections_.remove_if([&](Connection& connection) {
      const bool readable = (++wait)->revents != 0;
      if (connection.region == 0) return readable && !Serve(connection);
      // Either the client has closed it, or idle regions would starve all requests of memory.
      if (!readable && registered_bytes_ <= MaxBytes()) return false;
      Unregister(connection.region);
      return true;
    });
    if (waits[0].revents != 0 && !stop.stop_requested()) Accept();
  }
}

void SharedRegions::Accept() {
  Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket.valid()) {
    // The process may be out of descriptors, and the connection then waits in the backlog.
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return;
  }
  connections_.push_back({std::move(socket)});
  // Connections that never register must not crowd out those that will.
  if (connections_.size() > kMaxRegions + 32)
    connections_.erase(std::ranges::find(connections_, 0, &Connection::region));
}

bool SharedRegions::Serve(Connection& connection) {
  const absl::StatusOr<SocketMessage> message = Receive(connection.socket);
  if (!message.ok()) return false;
  // A wrong secret closes the connection, so each guess costs far more than the comparison shows.
  const absl::StatusOr<uint64_t> region = message->bytes == secret_
                                              ? Register(message->attached)
                                              : absl::PermissionDeniedError("the secret is wrong");
  connection.region = region.value_or(0);
  if (const auto now = std::chrono::steady_clock::now(); !region.ok() && now >= next_warning_) {
    next_warning_ = now + std::chrono::minutes(1);
    Log(Level::kWarning, "a shared memory region was refused, so its client uses gRPC",
        {{"error", std::string(region.status().message())}});
  }
  v1::RegisteredRegion reply;
  reply.set_region(connection.region);
  reply.set_error(std::string(region.status().message()));
  // If the client has left, the next poll says so.
  Send(connection.socket, reply.SerializeAsString()).IgnoreError();
  return region.ok();
}

absl::StatusOr<uint64_t> SharedRegions::Register(const Descriptor& file) {
  const absl::StatusOr<size_t> size = SizeOfSealedMemory(file);
  if (!size.ok()) return size.status();
  if (const size_t max_bytes = MaxBytes(); registered_bytes_ + *size > max_bytes) {
    return absl::ResourceExhaustedError(
        Cat("all regions together would take ", OverLimit(registered_bytes_ + *size, max_bytes)));
  }
  // A page belongs to the process that touches it first, which may well be this one.
  Reservation reservation(memory_.limit(), MemoryUse::kReplies);
  if (auto status = reservation.Resize(*size); !status.ok()) return status;

  const MutexLock lock(mutex_);
  if (regions_.size() == kMaxRegions)
    return absl::ResourceExhaustedError(Cat(kMaxRegions, " regions are registered already"));
  void* start = mmap(nullptr, *size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (start == MAP_FAILED) return ErrnoError("cannot map the region");
  // The number cannot be guessed, so no client can use another's region.
  const uint64_t region = RandomBits();
  regions_[region] =
      Lease(new MappedRegion({static_cast<std::byte*>(start), *size}, std::move(reservation)));
  registered_bytes_ += *size;
  return region;
}

void SharedRegions::Unregister(uint64_t region) {
  Lease last;  // Unmapping is slow, so it happens after the lock is released.
  const MutexLock lock(mutex_);
  last = std::move(regions_.extract(region).mapped());
  registered_bytes_ -= last.bytes().size();
}

size_t SharedRegions::MaxBytes() const {
  return std::min(memory_.max_replies(), memory_.limit()->limit()) / 2;
}

}  // namespace sparch::server
