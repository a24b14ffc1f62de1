#pragma once

#include <atomic>
#include <stop_token>

#include "server/models/table_cache.h"
#include "sparse_arch/files/model_folder.h"

namespace sparch::server {

struct LoadRequest {
  std::string name;
  int64_t version = 0;
  std::string folder;
  EngineOptions engine;
  size_t memory_budget = SIZE_MAX;
  int threads = 0;  // The most threads to read with. 0 means all of the executor's.
  // The update that this version has already served, if it is being loaded again.
  int64_t served_sequence = 0;
  std::stop_token stop;
};

// Loads one version in steps, sharing the tables that other versions have loaded. It never evicts.
// Call Prepare first, and Load once CheckRoom succeeds. Between them the caller may make room.
class Loader {
 public:
  Loader(LoadRequest request, const ModelOwner& owner)
      : request_(std::move(request)), owner_(owner) {}

  // Parses the folder, loads the head, and places the tables as if only `staying` were in memory.
  // Returns RESOURCE_EXHAUSTED if the version would not fit even then.
  absl::Status Prepare(std::span<const ServedModel* const> staying);
  // Returns RESOURCE_EXHAUSTED, with the room that is needed, if the model does not fit now.
  absl::Status CheckRoom() const;
  // Reads every table and checks its checksum, without keeping any rows.
  absl::Status VerifyTables();
  // Returns a version that is verified, up to date and warm. It also warms `outputs`.
  absl::StatusOr<ServedModel> Load(Metrics& metrics, OutputAllocator& outputs);

 private:
  const TableInfo& Info(size_t table) const { return folder_.schema.tables[table]; }
  absl::Status PlanTables(const TableCache& staying, const TableCache& all);
  absl::Status VerifyTable(size_t table);
  absl::Status OnBlock(size_t bytes);
  size_t OwnBytes() const;
  std::string DescribeNeed(size_t bytes, const TableCache& others) const;
  void LogLoaded(const ServedModel& model) const;

  const LoadRequest request_;
  const ModelOwner& owner_;
  const std::string label_ = VersionLabel(request_.name, request_.version);
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  ModelFolder folder_;
  ModelPlacement placement_;
  // By table and shard. These copies keep the rows in memory even if their version is evicted.
  std::map<std::pair<size_t, size_t>, Table> shared_;
  // Until a table is verified, its checksum is the one that the config states.
  std::vector<std::string> checksums_;
  std::vector<bool> verified_;
  size_t file_bytes_ = 0;
  std::atomic<size_t> read_bytes_ = 0;
  std::atomic<int64_t> logged_interval_ = 0;
};

}  // namespace sparch::server
