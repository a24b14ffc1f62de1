#pragma once

#include <cstddef>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/pool_task.h"
#include "sparch/context.h"
#include "sparse_arch/files/table_file.h"
#include "sparse_arch/tables/table.h"

namespace sparch {

// One executor's part of a batch. All pointers but the rows of its own tables are to host memory.
struct Work {
  std::span<const PoolTask> tasks;  // at least one, each with at least one bag
  // Every destination lies in here.
  std::span<std::byte> outputs;
  // If so, the executor may write all of `outputs`; otherwise only its destinations' columns.
  bool sole_writer = true;
};

// A device that holds tables and pools from them. Thread-safe; models may share one.
class Executor {
 public:
  using Write = std::function<absl::Status()>;

  virtual ~Executor() = default;

  // Asked before a model's first Load, so that one that cannot fit fails at once, with its whole
  // size.
  virtual absl::Status CheckRoom(std::span<const TableInfo> /*tables*/) { return absl::OkStatus(); }

  // For the planner. RAM has a budget instead.
  virtual absl::StatusOr<size_t> FreeBytes() { return SIZE_MAX; }

  // If so, Pool returns before the work is done, and a batch starts it before the others.
  virtual bool works_apart() const { return false; }

  // Reads the rows into this device's memory. The table may outlive the executor.
  virtual absl::StatusOr<Table> Load(const TableFile& file) = 0;

  // Gets ready to replace some distinct `rows` of one of its tables with `values`, which are in
  // host memory. The result does that, and is called while no work reads the table. The arguments
  // and the executor outlive it.
  virtual absl::StatusOr<Write> StageRows(const Table& /*table*/, std::span<const int64_t> /*rows*/,
                                          const TableView& /*values*/) {
    return absl::UnimplementedError("this executor's tables cannot be updated");
  }

  // Calls `done` once the outputs are written, or will never be touched again. `work` and
  // `context` stay valid until then.
  virtual void Pool(const Work& work, const Context& context, Done done) = 0;
};

}  // namespace sparch
