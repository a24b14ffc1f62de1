#include "sparse_arch/stores/ssd_files.h"

#include <fcntl.h>
#include <rocksdb/env.h>
#include <rocksdb/file_system.h>
#include <sys/uio.h>
#include <unistd.h>

#include <system_error>

namespace sparch {
namespace {

using rocksdb::IOStatus;

thread_local bool may_wait = true;

IOStatus Failure(const std::string& path) {
  return IOStatus::IOError(path, std::generic_category().message(errno));
}

class SstFile final : public rocksdb::FSRandomAccessFile {
 public:
  SstFile(int descriptor, std::string path) : descriptor_(descriptor), path_(std::move(path)) {
    posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);
  }
  ~SstFile() override { close(descriptor_); }

  IOStatus Read(uint64_t offset, size_t size, const rocksdb::IOOptions& /*options*/,
                rocksdb::Slice* result, char* scratch,
                rocksdb::IODebugContext* /*debug*/) const override {
    size_t done = 0;
    while (done < size) {
      const iovec rest{scratch + done, size - done};
      const ssize_t count = preadv2(descriptor_, &rest, 1, static_cast<off_t>(offset + done),
                                    may_wait ? 0 : RWF_NOWAIT);
      if (count < 0 && errno != EINTR) return Failure(path_);
      if (count == 0) break;
      if (count > 0) done += static_cast<size_t>(count);
    }
    *result = {scratch, done};
    return IOStatus::OK();
  }

 private:
  const int descriptor_;
  const std::string path_;
};

class Files final : public rocksdb::FileSystemWrapper {
 public:
  Files() : FileSystemWrapper(rocksdb::FileSystem::Default()) {}

  const char* Name() const override { return "sparch"; }

  IOStatus NewRandomAccessFile(const std::string& path, const rocksdb::FileOptions& /*options*/,
                               std::unique_ptr<rocksdb::FSRandomAccessFile>* file,
                               rocksdb::IODebugContext* /*debug*/) override {
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return Failure(path);
    *file = std::make_unique<SstFile>(descriptor, path);
    return IOStatus::OK();
  }
};

}  // namespace

rocksdb::Env* SsdEnv() {
  static rocksdb::Env* env = rocksdb::NewCompositeEnv(std::make_shared<Files>()).release();
  return env;
}

WithoutWaiting::WithoutWaiting() { may_wait = false; }
WithoutWaiting::~WithoutWaiting() { may_wait = true; }

}  // namespace sparch
