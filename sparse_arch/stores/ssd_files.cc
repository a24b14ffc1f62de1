#include "sparse_arch/stores/ssd_files.h"

#include <fcntl.h>
#include <rocksdb/env.h>
#include <rocksdb/file_system.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "base/transfer_all.h"

namespace sparch {
namespace {

using rocksdb::IOStatus;

thread_local ReadScope::Rules read_rules;
std::atomic<rlim_t> kept_descriptors = 0;

IOStatus Failure(const std::string& path) {
  const int code = errno;
  const std::string reason = std::generic_category().message(code);
  return code == ENOENT ? IOStatus::PathNotFound(path, reason) : IOStatus::IOError(path, reason);
}

ssize_t ReadAt(int descriptor, uint64_t offset, std::span<char> bytes) {
  const auto read = [](int file, void* to, size_t count, off_t at) {
    const iovec part{to, count};
    return preadv2(file, &part, 1, at, read_rules.may_block ? 0 : RWF_NOWAIT);
  };
  return TransferAll(read, descriptor, offset, bytes);
}

class SstFile final : public rocksdb::FSRandomAccessFile {
 public:
  explicit SstFile(std::string path) : path_(std::move(path)) {}
  ~SstFile() override {
    if (kept_ < 0) return;
    close(kept_);
    --kept_descriptors;
  }

  IOStatus Open() {
    return WithNewDescriptor([this](int /*descriptor*/, const Start& start) {
      start_ = start;
      return IOStatus::OK();
    });
  }

  IOStatus Read(uint64_t offset, size_t size, const rocksdb::IOOptions& /*options*/,
                rocksdb::Slice* result, char* scratch,
                rocksdb::IODebugContext* /*debug*/) const override {
    const auto read = [&](int descriptor) {
      const ssize_t count = ReadAt(descriptor, offset, {scratch, size});
      if (count < 0) return Failure(path_);
      *result = {scratch, static_cast<size_t>(count)};
      return IOStatus::OK();
    };
    if (read_rules.may_read && !read_rules.may_read(size))
      return IOStatus::IOError("the read was stopped");
    if (const int descriptor = kept_; descriptor >= 0) return read(descriptor);
    if (!read_rules.may_block) return IOStatus::IOError("opening the file may block");
    return WithNewDescriptor([&](int descriptor, const Start& start) {
      return start == start_ ? read(descriptor) : IOStatus::Corruption(path_, "it was replaced");
    });
  }

 private:
  // The first bytes hold the file's first key. As the folder is named after the table's contents,
  // they tell a copy of the file from a file with other rows.
  using Start = std::array<char, 32>;

  // Opens the file and calls `use`. If that succeeds, and there is room, the file stays open.
  template <typename Use>
  IOStatus WithNewDescriptor(const Use& use) const {
    const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return Failure(path_);
    absl::Cleanup closer = [descriptor] { close(descriptor); };
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
    Start start{};
    IOStatus status = ReadAt(descriptor, 0, start) < 0 ? Failure(path_) : use(descriptor, start);
    if (status.ok() && Keep(descriptor)) std::move(closer).Cancel();
    return status;
  }

  bool Keep(int descriptor) const {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    int none = -1;
    if (++kept_descriptors <= limit.rlim_cur / 2 && kept_.compare_exchange_strong(none, descriptor))
      return true;
    --kept_descriptors;
    return false;
  }

  const std::string path_;
  Start start_{};
  mutable std::atomic<int> kept_ = -1;
};

class Files final : public rocksdb::FileSystemWrapper {
 public:
  Files() : FileSystemWrapper(rocksdb::FileSystem::Default()) {}

  const char* Name() const override { return "sparch"; }

  IOStatus NewRandomAccessFile(const std::string& path, const rocksdb::FileOptions& /*options*/,
                               std::unique_ptr<rocksdb::FSRandomAccessFile>* file,
                               rocksdb::IODebugContext* /*debug*/) override {
    auto opened = std::make_unique<SstFile>(path);
    IOStatus status = opened->Open();
    if (status.ok()) *file = std::move(opened);
    return status;
  }
};

// A read-only database has nothing to flush or compact, but RocksDB would start threads for that.
class WithoutThreads final : public rocksdb::EnvWrapper {
 public:
  explicit WithoutThreads(const std::shared_ptr<rocksdb::FileSystem>& files)
      : EnvWrapper(rocksdb::NewCompositeEnv(files)) {
    file_system_ = files;
  }

  void IncBackgroundThreadsIfNeeded(int /*threads*/, Priority /*pool*/) override {}
};

}  // namespace

rocksdb::Env* SsdEnv() {
  static auto* env = new WithoutThreads(std::make_shared<Files>());
  return env;
}

ReadScope::ReadScope(Rules rules) { read_rules = std::move(rules); }
ReadScope::~ReadScope() { read_rules = {}; }

}  // namespace sparch
