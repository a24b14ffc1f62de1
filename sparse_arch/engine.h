// The engine: a loaded model that pools requests. This is the library's front door.
//
//   auto engine = sparch::Engine::Load("models/ranker");
//   sparch::BufferPool buffers(1 << 30);
//   sparch::Result result;
//   absl::Status status = (*engine)->Run(request, buffers, result);
//   const sparch::Tensor* pair = result.Find("pair");
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "sparse_arch/context.h"
#include "sparse_arch/limits.h"
#include "sparse_arch/request.h"
#include "sparse_arch/result.h"

namespace sparch {

class Executor;
class RowStore;
class TableFile;
struct ModelFolder;
struct Schema;
struct Table;
namespace v1 {
class GoldenRequests;
}

// Where one table lives.
struct Placement {
  // Pools from the table. Null means the engine's own executor.
  std::shared_ptr<Executor> executor;
  // If set, the rows are not loaded: each batch gathers those it needs.
  std::shared_ptr<RowStore> store;
  // If set, the same rows as another engine has on this executor. They are shared, and not read.
  const Table* shared = nullptr;
};

struct EngineOptions {
  Limits limits;
  // Null means the CPU, on the calling thread alone.
  std::shared_ptr<Executor> executor;
  // Asked once per table. Null leaves them all to `executor`.
  std::function<Placement(const TableFile&)> place;
  // Runs a task soon, on another thread. With it, the head never runs on a device's or a store's.
  std::function<void(std::function<void()>)> defer;
};

// Thread-safe. Once warm, a run that succeeds allocates nothing, unless it has a head or a top k.
class Engine {
 public:
  // Reads a model folder, and checks its checksums. The files are not needed afterwards.
  static absl::StatusOr<std::unique_ptr<Engine>> Load(const std::string& folder,
                                                      const EngineOptions& options = {});
  static absl::StatusOr<std::unique_ptr<Engine>> Load(const ModelFolder& folder,
                                                      const EngineOptions& options = {});

  // Waits until the runs in flight have their results. Their `done` may not have been called yet,
  // which is what lets it drop the last hold on the engine.
  ~Engine();

  const Schema& schema() const;
  // Those of the folder, perhaps none, for golden/golden.h to replay.
  const v1::GoldenRequests& golden() const;
  // The memory that the loaded tables take on their devices.
  size_t table_bytes() const;
  // By its place in the schema. It has no memory if it is in a store.
  const Table& table(size_t index) const;

  // Fills `result` and calls `done`: before it returns if every table is in RAM on a CPU executor,
  // else perhaps later and on another thread. `allocator`, `result` and all that `request` points
  // at must last until then. A request that is wrong or past a limit gets INVALID_ARGUMENT, and has
  // no effect on any other.
  void Run(const Request& request, const Context& context, OutputAllocator& allocator,
           Result& result, Done done) const;

  // The same, but it waits.
  absl::Status Run(const Request& request, OutputAllocator& allocator, Result& result,
                   const Context& context = {}) const;

 private:
  struct State;
  explicit Engine(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace sparch
