#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "server/models/loader.h"
#include "server/models/registry.h"

namespace sparch::server {

// Decides which versions are loaded, on a thread of its own, and keeps the registry up to date. The
// rules are in docs/versions.md. Thread-safe.
class Manager {
 public:
  struct Options {
    // Each is version 1 of the model that has its name, and is not watched.
    std::vector<std::string> folders;
    // Watched, unless empty.
    std::string repository;
    size_t keep_versions = 2;
    std::chrono::milliseconds poll_interval = std::chrono::seconds(1);
    // How long a version's files must stay as they are before it is read.
    std::chrono::milliseconds settle_time = std::chrono::milliseconds(200);
    // To read with while requests are being served.
    int background_threads = 1;
    Loader::Options loader;
    // Called on the manager's thread when a model starts or stops being served, and with "" when
    // the server turns ready or not.
    std::function<void(const std::string& name, bool serving)> on_serving;
  };

  // Checks the options, and starts loading.
  static absl::StatusOr<std::unique_ptr<Manager>> Start(Options options, Registry& registry,
                                                        Metrics& metrics, OutputAllocator& outputs);

  // Unloads everything, and waits until every handle is gone.
  virtual ~Manager() = default;

  // Comes once all that was there at the start has been tried. An error means that one of `folders`
  // does not load.
  virtual std::shared_future<absl::Status> started() const = 0;

  // As in admin.proto.
  virtual std::future<absl::Status> Load(const std::string& name, int64_t version) = 0;
  virtual std::future<absl::Status> Unload(const std::string& name, int64_t version) = 0;
};

}  // namespace sparch::server
