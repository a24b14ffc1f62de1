// A RocksDB file system that lets a thread read from the page cache without waiting for the disk.
#pragma once

namespace rocksdb {
class Env;
}

namespace sparch {

rocksdb::Env* SsdEnv();

// While one of these exists, its thread's reads through SsdEnv fail instead of blocking.
class NonBlockingReads {
 public:
  NonBlockingReads();
  NonBlockingReads(const NonBlockingReads&) = delete;
  ~NonBlockingReads();
};

}  // namespace sparch
