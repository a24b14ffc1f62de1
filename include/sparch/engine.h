// The engine: a loaded model that runs requests in this process. Start here.
//
//   auto engine = sparch::LoadModel("models/ranker");
//   sparch::BufferPool buffers(1 << 30);
//   sparch::Result result;
//   absl::Status status = (*engine)->Run(request, buffers, result);
//   const sparch::Tensor* pair = result.Find("pair");
#pragma once

#include <memory>
#include <span>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "sparch/context.h"
#include "sparch/memory.h"
#include "sparch/options.h"
#include "sparch/request.h"
#include "sparch/result.h"

namespace sparch {

struct ModelFolder;
struct Schema;
struct Shard;
struct Update;
namespace v1 {
class GoldenRequests;
class ModelMetadata;
}  // namespace v1

// Thread-safe. Once the engine is warm, a request that succeeds allocates nothing, unless it uses
// a head or needs rows that are not in a store's cache.
class Engine {
 public:
  // These two load the base model and check its checksums. Unlike LoadModel, they neither replay
  // the golden requests nor apply the folder's updates.
  static absl::StatusOr<std::unique_ptr<Engine>> Load(const std::string& folder,
                                                      const EngineOptions& options = {});
  static absl::StatusOr<std::unique_ptr<Engine>> Load(const ModelFolder& folder,
                                                      const EngineOptions& options = {});

  // Waits until the requests in flight have their results. Their `done` may not have been called
  // yet, so a `done` may itself destroy the engine.
  ~Engine();

  // Fills `result` and calls `done`. That happens before Run returns if every table is in RAM and
  // no update is being applied. Otherwise it may happen later, on another thread. `allocator`,
  // `result` and all that `request` points at must last until then. A request that is wrong or
  // past a limit gets INVALID_ARGUMENT, with the details of errors.h, and affects no other request.
  void Run(const Request& request, const Context& context, OutputAllocator& allocator,
           Result& result, Done done) const;

  // Runs a request and waits for it.
  absl::Status Run(const Request& request, OutputAllocator& allocator, Result& result,
                   const Context& context = {}) const;

  // Lists the model's features, tables and outputs. Include "sparch/v1/model_metadata.pb.h" to
  // use it.
  v1::ModelMetadata metadata() const;
  // Returns the memory that the loaded tables take on their devices.
  size_t table_bytes() const;
  // Returns true if a request may have to wait for SSD or Redis.
  bool has_stores() const;

  // The remaining methods serve the server and the tools. Their types are not in the public API.

  const Schema& schema() const;
  // Returns the folder's golden requests. There may be none.
  const v1::GoldenRequests& golden() const;
  // Returns the column shards of the table that has this position in the schema.
  std::span<const Shard> shards(size_t table) const;

  // Applies an update between requests, so that each request sees all of it or none. Only one
  // thread at a time may call this, and never from a `done`. After a failure, apply the same
  // update again. If it failed part way, requests get UNAVAILABLE until it succeeds.
  absl::Status Apply(const Update& update, int64_t sequence);

  // Computes items ahead of the requests, until the item cache is full, half a minute has passed,
  // or `stop` is requested. It must not run at the same time as Apply.
  void FillItemCache(const std::stop_token& stop = {});
  // Fails, naming the item and the column, if the model would reject an item of the catalog. Load
  // checks the base in this way. It must not run at the same time as Apply.
  absl::Status CheckCatalog() const;

  struct CatalogState {
    const Table* records = nullptr;  // These are the base's. It is null if there is no catalog.
    size_t items = 0;
    size_t cached_items = 0;
    size_t cache_capacity = 0;
  };
  CatalogState catalog() const;

 private:
  struct State;
  explicit Engine(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// Loads a model folder as the server does: it checks the checksums, replays the golden requests,
// applies the updates that have been published, and fills the item cache. Afterwards only tables on
// SSD need their files.
absl::StatusOr<std::unique_ptr<Engine>> LoadModel(const std::string& folder,
                                                  const EngineOptions& options = {});

}  // namespace sparch
