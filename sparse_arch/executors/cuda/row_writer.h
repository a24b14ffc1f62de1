#pragma once

#include <optional>

#include "base/mutex.h"
#include "sparch/memory.h"
#include "sparse_arch/executors/cuda/runtime.h"
#include "sparse_arch/executors/executor.h"

namespace sparch::cuda {

// Copies new rows to the device ahead of time, so that putting them in place is one launch.
// Thread-safe.
class RowWriter {
 public:
  explicit RowWriter(int device);

  // As Executor::StageRows. The writer must outlive the result.
  absl::StatusOr<Executor::Write> Stage(const Table& table, std::span<const int64_t> rows,
                                        const TableView& values);

 private:
  // Does `work` on the stream, and waits for it.
  absl::Status OnStream(absl::FunctionRef<absl::Status(const Stream&)> work);

  const int device_;
  // Kept for reuse, because freeing device memory stalls every stream.
  BufferPool staging_;
  Mutex mutex_;
  std::optional<Stream> stream_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparch::cuda
