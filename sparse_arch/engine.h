// The engine: a loaded model that pools requests. This is the library's front door.
//
//   auto engine = sparch::Engine::Load("models/ranker");
//   sparch::BufferPool buffers(1 << 30);
//   sparch::Result result;
//   absl::Status status = (*engine)->Run(request, buffers, result);
//   const sparch::Tensor* pair = result.Find("pair");
#pragma once

#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "sparse_arch/context.h"
#include "sparse_arch/options.h"
#include "sparse_arch/request.h"
#include "sparse_arch/result.h"

namespace sparch {

struct ModelFolder;
struct Schema;
struct Shard;
struct Update;
namespace v1 {
class GoldenRequests;
}

// Thread-safe. Once warm, a run that succeeds allocates nothing, unless it has a head, a top k, or
// rows that a cache lacks.
class Engine {
 public:
  // Reads a model folder, without its updates, and checks its checksums. Only tables on SSD need
  // their files afterwards, and hold them open.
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
  // Of a table, by its place in the schema.
  std::span<const Shard> shards(size_t table) const;
  // Whether a run may have to wait for SSD or Redis.
  bool has_stores() const;

  // Fills `result` and calls `done`: before it returns if every table is in RAM on a CPU executor
  // and no update is being applied, else perhaps later and on another thread. `allocator`, `result`
  // and all that `request` points at must last until then. A request that is wrong or past a limit
  // gets INVALID_ARGUMENT, and has no effect on any other.
  void Run(const Request& request, const Context& context, OutputAllocator& allocator,
           Result& result, Done done) const;

  // The same, but it waits.
  absl::Status Run(const Request& request, OutputAllocator& allocator, Result& result,
                   const Context& context = {}) const;

  // Applies an update, from updates/update_log.h, between runs: each sees all of it or none. One
  // thread at a time calls it, and never from a `done`. After a failure, try the same one again;
  // if the failure was part way, runs get UNAVAILABLE until that succeeds.
  absl::Status Apply(const Update& update, int64_t sequence);

 private:
  struct State;
  class GatedRun;
  explicit Engine(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace sparch
