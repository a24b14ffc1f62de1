#include "sparse_arch/stores/ssd_files.h"

#include <fcntl.h>
#include <rocksdb/env.h>
#include <rocksdb/file_system.h>
#include <sys/uio.h>
#include <unistd.h>

#include <system_error>

#include "base/transfer_all.h"

namespace sparch {
namespace {

using rocksdb::IOStatus;

thread_local bool may_block = true;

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
    const auto read = [](int descriptor, void* to, size_t count, off_t at) {
      const iovec part{to, count};
      return preadv2(descriptor, &part, 1, at, may_block ? 0 : RWF_NOWAIT);
    };
    const ssize_t count = TransferAll(read, descriptor_, offset, std::span(scratch, size));
    if (count < 0) return Failure(path_);
    *result = {scratch, static_cast<size_t>(count)};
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

NonBlockingReads::NonBlockingReads() { may_block = false; }
NonBlockingReads::~NonBlockingReads() { may_block = true; }

}  // namespace sparch
