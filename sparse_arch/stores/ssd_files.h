// How RocksDB reads an SSD table's files: so that a thread can take what is in the page cache, and
// never wait for the disk.
#pragma once

namespace rocksdb {
class Env;
}

namespace sparch {

rocksdb::Env* SsdEnv();

// While one exists, its thread's reads through SsdEnv fail if they would wait.
class WithoutWaiting {
 public:
  WithoutWaiting();
  WithoutWaiting(const WithoutWaiting&) = delete;
  ~WithoutWaiting();
};

}  // namespace sparch
