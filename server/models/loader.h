#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "server/models/served_model.h"

namespace sparch::server {

// Loads and frees versions, within a memory budget. Tables with the same rows are loaded once. One
// thread uses it, and that thread does all the freeing; handles may be dropped on any.
class Loader {
 public:
  struct Options {
    EngineOptions engine;  // with an executor
    size_t memory_budget = SIZE_MAX;
  };

  struct Order {
    std::string name;
    int64_t version = 0;
    std::string folder;
    int threads = 0;  // to read with; 0 means all of the executor's
    // All versions that the caller has a handle to. Any others are on their way out.
    std::vector<const ServedModel*> held;
    // Those of them that may go to make room, the least needed first. None does before the new
    // one's checksums are known to be right. `evict` is to drop the caller's handles to one of
    // them.
    std::vector<const ServedModel*> evictable;
    std::function<void(const ServedModel&)> evict;
    // The same version as it is loaded now, or null.
    const ServedModel* replaces = nullptr;
  };

  // `outputs` is warmed along with each version.
  Loader(Options options, Metrics& metrics, OutputAllocator& outputs)
      : options_(std::move(options)), metrics_(metrics), outputs_(outputs) {}
  // Waits until every handle is gone.
  ~Loader();

  // A version that is checked and warm. RESOURCE_EXHAUSTED if it does not fit, in which case
  // nothing was allocated for it; CANCELLED soon after `stop`.
  absl::StatusOr<ModelHandle> Load(const Order& order, const std::stop_token& stop);

  // Frees the versions whose last handle has gone.
  void FreeDropped();

  // Of the budget.
  size_t used_bytes() const;
  // The memory that the tables of all versions of a model take together, by device.
  std::map<std::string, size_t> TableBytes(const std::string& name) const;

 private:
  class Attempt;

  std::vector<const ServedModel*> All() const;
  // Waits until some version's last handle has gone, or a moment has passed.
  void WaitForDrop();
  ModelHandle Adopt(std::unique_ptr<ServedModel> model);

  const Options options_;
  Metrics& metrics_;
  OutputAllocator& outputs_;
  std::vector<std::unique_ptr<ServedModel>> models_;

  Mutex mutex_;
  std::condition_variable dropped_one_;
  std::vector<const ServedModel*> dropped_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparch::server
