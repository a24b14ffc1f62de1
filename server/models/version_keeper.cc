#include "server/models/version_keeper.h"

#include <algorithm>

#include "base/status.h"
#include "server/log.h"
#include "sparse_arch/files/model_folder.h"

namespace sparch::server {
namespace {

using v1::VersionStatus;

// A failure may be the disk's and pass, or files may be mended without a change that shows. The
// interval doubles, up to about an hour.
constexpr std::chrono::seconds kRetryInterval(60);
// For a store that is down. It doubles up to about a minute.
constexpr std::chrono::seconds kStoreRetryInterval(3);

std::string Label(const std::string& name, int64_t version) {
  return Cat("model ", Quote(name), " version ", version);
}

}  // namespace

const VersionKeeper::Version* VersionKeeper::Model::Default() const {
  for (const auto& [number, version] : versions) {
    if (version.model != nullptr) return &version;
  }
  return nullptr;
}

VersionKeeper::VersionKeeper(const Manager::Options& options, Registry& registry, Metrics& metrics,
                             OutputAllocator& outputs)
    : options_(options),
      registry_(registry),
      metrics_(metrics),
      loader_(options.loader, metrics, outputs) {
  for (const std::string& folder : options.folders)
    models_[ModelName(folder)] = {.versions = {{1, {.folder = folder}}}, .watched = false};
  PublishTotals();
}

VersionKeeper::~VersionKeeper() {
  for (const auto& [name, model] : models_) {
    for (const auto& [number, version] : model.versions) registry_.Erase(name, number);
  }
}

bool VersionKeeper::Reconcile(bool at_once, const std::stop_token& stop) {
  stop_ = stop;
  at_once_ = at_once;
  settling_ = false;
  if (!options_.repository.empty()) ReadRepository();
  // Every model's newest version comes before any model's spare ones.
  for (const size_t count : {size_t{1}, options_.keep_versions}) {
    for (auto& [name, model] : models_) {
      LoadNewest(name, count);
      UnloadSurplus(name);
      if (!started_ && !model.watched && model.Default() == nullptr) return false;
    }
  }
  loader_.FreeDropped();
  for (auto& [name, model] : models_) {
    Publish(name);
    std::erase_if(model.versions, [](const auto& entry) {
      return entry.second.folder.empty() && entry.second.model == nullptr;
    });
  }
  std::erase_if(models_, [](const auto& entry) {
    return entry.second.versions.empty() && !entry.second.withheld;
  });
  started_ = true;
  PublishTotals();
  return settling_;
}

void VersionKeeper::ReadRepository() {
  absl::StatusOr<Listing> listing = ListRepository(options_.repository);
  std::set<std::string> problems;
  if (listing.ok()) {
    problems.insert(listing->problems.begin(), listing->problems.end());
    for (auto& [name, model] : models_) {
      for (auto& [number, version] : model.versions) {
        if (!model.watched || version.folder.empty() || listing->unreadable.contains(name))
          continue;
        version.folder.clear();
        const auto listed = listing->models.find(name);
        if (version.model != nullptr &&
            (listed == listing->models.end() || !listed->second.contains(number)))
          RetryThoseWithoutRoom();
      }
    }
    for (const auto& [name, folders] : listing->models) {
      Model& model = models_[name];
      if (!model.watched) {
        problems.insert(
            Cat("the repository's ", Quote(name), " is ignored: --model gives that name"));
        continue;
      }
      for (const auto& [number, folder] : folders) model.versions[number].folder = folder;
    }
  } else {
    problems.insert(Cat(listing.status().message(), "; the loaded models stay"));
  }
  for (const std::string& problem : problems) {
    if (!problems_.contains(problem)) Log(Level::kWarning, problem);
  }
  problems_ = std::move(problems);
}

void VersionKeeper::LoadNewest(const std::string& name, size_t count) {
  Model& model = models_.at(name);
  size_t kept = 0;
  for (auto& [number, version] : model.versions) {
    const bool wanted = model.IsEligible(version) && (kept < count || version.requested);
    if (count == options_.keep_versions || wanted) version.wanted = wanted;
    if (!wanted || stop_.stop_requested()) continue;
    if (IsDue(model, version)) Load(name, number, /*newest=*/kept == 0);
    if (version.model != nullptr) ++kept;
    // If this spare version has no room, an older one is not worth its place.
    if (kept > 0 && absl::IsResourceExhausted(version.failure)) kept = count;
  }
}

bool VersionKeeper::IsDue(const Model& model, Version& version) {
  const Clock::time_point now = Clock::now();
  std::string signature = model.watched ? FolderSignature(version.folder) : "";
  if (signature != version.signature) {
    version.signature = std::move(signature);
    version.signature_since = now;
    version.failures = 0;
    version.failure = absl::OkStatus();
  }
  if (version.model != nullptr && version.signature == version.loaded_signature) return false;
  if (!version.failure.ok())
    return !absl::IsResourceExhausted(version.failure) && now >= version.retry_at;
  if (at_once_ || now - version.signature_since >= options_.settle_time) return true;
  settling_ = true;
  return false;
}

void VersionKeeper::Load(const std::string& name, int64_t number, bool newest) {
  Model& model = models_.at(name);
  Version& version = model.versions.at(number);
  // Once files have failed, a try that only time has brought on is not worth a version.
  const bool may_evict = (newest || version.requested) && version.failure.ok();
  if (version.model == nullptr && version.failure.ok())
    registry_.Set(name, number, {VersionStatus::LOADING});
  Loader::Order order{name, number, version.folder, ready_ ? options_.background_threads : 0};
  for (const auto& [other_name, other] : models_) {
    for (const auto& [other_number, loaded] : other.versions) {
      if (loaded.model != nullptr) order.held.push_back(loaded.model.get());
    }
  }
  order.replaces = version.model.get();
  if (may_evict) ListEvictable(name, order);
  order.evict = [&](const ServedModel& evicted) {
    Unload(std::string(evicted.name), evicted.version,
           Cat("to make room for ", Label(name, number)));
  };

  absl::StatusOr<ModelHandle> loaded = loader_.Load(order, stop_);
  if (model.watched && FolderSignature(version.folder) != version.signature) {
    settling_ = true;  // what was read may be a mixture
  } else if (loaded.ok()) {
    version.model = *std::move(loaded);
    version.loaded_signature = version.signature;
    version.failure = absl::OkStatus();
    metrics_.CountLoad(name, /*succeeded=*/true);
    // The version before it has become a spare.
    if (newest) RetryThoseWithoutRoom();
  } else if (!stop_.stop_requested()) {
    RecordFailure(name, number, newest, loaded.status());
  }
  Publish(name);
}

void VersionKeeper::RecordFailure(const std::string& name, int64_t number, bool newest,
                                  absl::Status failure) {
  Model& model = models_.at(name);
  Version& version = model.versions.at(number);
  // A try that may not make room says nothing new about the files.
  if (!version.failure.ok() && absl::IsResourceExhausted(failure)) failure = version.failure;
  // That a spare version has no room is no fault.
  const bool fault = newest || !absl::IsResourceExhausted(failure);
  // The caller of Manager::Start reports those of `folders`.
  if (failure != version.failure && (started_ || model.watched))
    Log(fault ? Level::kError : Level::kInfo,
        Cat(Label(name, number), " is not loaded: ", failure.message()));
  version.failure = std::move(failure);
  const int doublings = version.failures++;
  version.retry_at = Clock::now() + (absl::IsUnavailable(version.failure)
                                         ? kStoreRetryInterval * (1 << std::min(doublings, 4))
                                         : kRetryInterval * (1 << std::min(doublings, 6)));
  if (fault) metrics_.CountLoad(name, /*succeeded=*/false);
}

void VersionKeeper::ListEvictable(const std::string& name, Loader::Order& order) const {
  for (const auto& [other_name, other] : models_) {
    std::vector<const ServedModel*> oldest_first;
    for (const auto& [number, version] : other.versions) {
      // A model's default version goes only for a version of the same model, and only if the
      // operator has taken it away.
      const bool in_use = other.IsEligible(version)
                              ? &version == other.Default() || version.requested
                              : &version == other.Default() && other_name != name;
      if (version.model != nullptr && !in_use)
        oldest_first.insert(oldest_first.begin(), version.model.get());
    }
    const auto at = other_name == name ? order.evictable.begin() : order.evictable.end();
    order.evictable.insert(at, oldest_first.begin(), oldest_first.end());
  }
}

void VersionKeeper::UnloadSurplus(const std::string& name) {
  Model& model = models_.at(name);
  bool any_eligible = false;
  bool any_loaded = false;
  bool any_coming = false;
  for (const auto& [number, version] : model.versions) {
    if (!model.IsEligible(version)) continue;
    any_eligible = true;
    any_loaded = any_loaded || version.model != nullptr;
    any_coming = any_coming || (version.wanted && version.failure.ok());
  }
  size_t kept = 0;
  for (auto& [number, version] : model.versions) {
    if (version.model == nullptr) continue;
    const char* why = nullptr;
    if (model.IsWithheld(version)) {
      if (any_loaded || !any_coming) why = "as the operator asked";
    } else if (version.folder.empty()) {
      // Until another can take over: a copy that removes the old version first leaves no gap.
      if (any_loaded || !any_eligible) why = "because its folder is gone";
    } else if (++kept > options_.keep_versions && !version.requested) {
      why = "because newer ones are loaded";
    }
    if (why == nullptr) continue;
    Unload(name, number, why);
    RetryThoseWithoutRoom();
    settling_ = true;  // so that it is freed soon after its last request
  }
}

void VersionKeeper::RetryThoseWithoutRoom() {
  for (auto& [name, model] : models_) {
    for (auto& [number, version] : model.versions) {
      if (absl::IsResourceExhausted(version.failure)) version.failure = absl::OkStatus();
    }
  }
}

void VersionKeeper::Unload(const std::string& name, int64_t number, std::string_view why) {
  Log(Level::kInfo, Cat("unloading ", Label(name, number), " ", why));
  Version& version = models_.at(name).versions.at(number);
  version.model = nullptr;
  version.wanted = false;
  Publish(name);
}

void VersionKeeper::Publish(const std::string& name) {
  Model& model = models_.at(name);
  for (const auto& [number, version] : model.versions) {
    const std::string reason(version.failure.message());
    if (version.model != nullptr) {
      registry_.Set(name, number,
                    {VersionStatus::READY, version.folder.empty() ? "its folder is gone" : reason,
                     version.model});
    } else if (!version.folder.empty() && model.IsWithheld(version)) {
      registry_.Set(name, number, {VersionStatus::UNLOADED, "the operator has unloaded it"});
    } else if (version.folder.empty() || !version.wanted) {
      registry_.Erase(name, number);
    } else if (version.failure.ok()) {
      registry_.Set(name, number, {VersionStatus::WAITING, "its files are new, or still changing"});
    } else {
      const bool no_room = absl::IsResourceExhausted(version.failure);
      registry_.Set(name, number,
                    {no_room ? VersionStatus::NO_ROOM : VersionStatus::FAILED, reason});
    }
  }
  metrics_.SetTableBytes(name, loader_.TableBytes(name));
  const bool serving = model.Default() != nullptr;
  if (std::exchange(model.serving, serving) != serving && options_.on_serving)
    options_.on_serving(name, serving);
  PublishTotals();
}

void VersionKeeper::PublishTotals() {
  registry_.SetMemory(loader_.used_bytes(), options_.loader.memory_budget);
  if (!started_ || stop_.stop_requested()) return;
  registry_.SetStarted();
  // One bad model must not take the others out of service.
  const auto serving = [](const auto& entry) { return entry.second.serving; };
  // A repository whose models are all unreadable or misplaced is not an empty one.
  const bool empty = models_.empty() && problems_.empty();
  const bool ready = empty || std::ranges::any_of(models_, serving);
  if (std::exchange(ready_, ready) != ready && options_.on_serving) options_.on_serving("", ready);
}

absl::Status VersionKeeper::Request(const std::string& name, int64_t version) {
  if (!options_.repository.empty()) ReadRepository();
  if (auto status = CheckKnown(name, version); !status.ok()) return status;
  Model& model = models_.at(name);
  if (version == 0) model.withheld = false;
  for (auto& [number, each] : model.versions) {
    if (version != 0 && number != version) continue;
    each.requested = version != 0;
    each.withheld = false;
    each.failure = absl::OkStatus();
  }
  return absl::OkStatus();
}

absl::Status VersionKeeper::Withhold(const std::string& name, int64_t version) {
  if (auto status = CheckKnown(name, version); !status.ok()) return status;
  Model& model = models_.at(name);
  if (version == 0) model.withheld = true;
  for (auto& [number, each] : model.versions) {
    if (version != 0 && number != version) continue;
    each.requested = false;
    each.withheld = true;
  }
  RetryThoseWithoutRoom();
  return absl::OkStatus();
}

absl::Status VersionKeeper::CheckKnown(const std::string& name, int64_t version) const {
  const auto model = models_.find(name);
  if (model == models_.end() || model->second.versions.empty())
    return absl::NotFoundError(Cat("unknown model ", Quote(name)));
  if (version == 0 || model->second.versions.contains(version)) return absl::OkStatus();
  return absl::NotFoundError(Cat("model ", Quote(name), " has no version ", version));
}

absl::Status VersionKeeper::Outcome(const std::string& name, int64_t version) const {
  if (auto status = CheckKnown(name, version); !status.ok()) return status;
  const auto& versions = models_.at(name).versions;
  const auto& [number, found] = version == 0 ? *versions.begin() : *versions.find(version);
  if (!found.failure.ok()) return At(found.failure, Label(name, number));
  if (found.model != nullptr) return absl::OkStatus();
  return absl::AbortedError(Cat(Label(name, number), " changed while it was being loaded"));
}

absl::Status VersionKeeper::FallbackOutcome(const std::string& name) const {
  const auto model = models_.find(name);
  if (model == models_.end() || model->second.serving) return absl::OkStatus();
  for (const auto& [number, version] : model->second.versions) {
    if (model->second.IsEligible(version) && !version.failure.ok())
      return At(version.failure, "it is unloaded, but ", Label(name, number),
                " cannot take over, so none is served");
  }
  return absl::OkStatus();
}

absl::Status VersionKeeper::FoldersOutcome() const {
  for (const auto& [name, model] : models_) {
    const absl::Status& failure = model.watched ? absl::OkStatus() : model.versions.at(1).failure;
    if (!failure.ok()) return At(failure, "model ", Quote(name));
  }
  return absl::OkStatus();
}

}  // namespace sparch::server
