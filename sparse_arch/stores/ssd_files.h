// The RocksDB environment in which tables are read. It lets a thread read from the page cache
// without waiting for the disk, bounds the number of open files, and starts no threads.
#pragma once

#include <cstddef>
#include <functional>

namespace rocksdb {
class Env;
}

namespace sparch {

// The files of all tables together keep at most half of the process's file descriptors. Any further
// file is opened for each read.
rocksdb::Env* SsdEnv();

// While one of these exists, it applies to its thread's reads through SsdEnv. They do not nest.
struct ReadScope {
  struct Rules {
    bool may_block = true;  // If false, a read fails instead of waiting for the disk.
    std::function<bool(size_t bytes)> may_read;  // If it is set, a read that it refuses fails.
  };

  explicit ReadScope(Rules rules);
  ReadScope(const ReadScope&) = delete;
  ~ReadScope();
};

}  // namespace sparch
