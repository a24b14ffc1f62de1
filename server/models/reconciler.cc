#include "server/models/reconciler.h"

#include "base/status.h"
#include "server/log.h"
#include "server/models/follower.h"
#include "server/models/repository.h"

namespace sparch::server {
namespace {

using v1::VersionStatus;

void ClearError(VersionState& version) {
  if (!version.error.ok()) version.state = VersionStatus::WAITING;
  version.error = absl::OkStatus();
}

// Returns true if the folder of a loaded version has just been removed.
bool SetFolders(ModelState& model, const std::map<int64_t, std::string>& folders) {
  bool removed = false;
  for (auto& [number, version] : model.versions) {
    removed |= version.loaded != nullptr && !version.folder.empty() && !folders.contains(number);
    version.folder.clear();
  }
  for (const auto& [number, folder] : folders) model.versions[number].folder = folder;
  return removed;
}

Registry::Versions ListVersions(const ModelState& model) {
  Registry::Versions entries;
  for (const auto& [number, version] : model.versions) {
    const bool removed = version.folder.empty();
    const std::string error(version.error.message());
    if (version.loaded != nullptr) {
      entries[number] = {VersionStatus::READY, removed ? "its folder is gone" : error,
                         version.loaded};
    } else if (!removed && model.IsDisabled(version)) {
      entries[number] = {VersionStatus::UNLOADED, "the operator has unloaded it"};
    } else if (!removed && version.listed) {
      const bool waiting = version.state == VersionStatus::WAITING;
      entries[number] = {version.state, waiting ? "its files are new, or still changing" : error};
    }
  }
  return entries;
}

}  // namespace

Reconciler::Reconciler(const Manager::Options& options, Registry& registry, Metrics& metrics,
                       OutputAllocator& outputs, std::stop_token stop)
    : options_(options),
      registry_(registry),
      metrics_(metrics),
      outputs_(outputs),
      stop_(std::move(stop)),
      snapshot_{.keep_versions = options.keep_versions} {
  for (const std::string& folder : options.folders)
    snapshot_.models[ModelName(folder)] = {.versions = {{1, {.folder = folder}}}, .watched = false};
  registry_.SetMemoryBudget(options.loader.memory_budget);
}

Reconciler::~Reconciler() {
  for (const auto& [name, model] : snapshot_.models) registry_.SetVersions(name, {});
}

bool Reconciler::Reconcile(bool immediately) {
  snapshot_.settle_time = immediately ? std::chrono::milliseconds(0) : options_.settle_time;
  ReadRepository();
  bool again_soon = false;
  // Every model gets its default version before any model gets a spare one.
  for (const size_t keep : {size_t{1}, options_.keep_versions}) {
    for (const auto& [name, model] : snapshot_.models) {
      RunningPass pass{{name, keep}};
      while (const std::optional<Action> action = NextAction(snapshot_, pass, options_.now())) {
        if (stop_.stop_requested()) return false;
        Execute(*action, pass);
      }
      if (pass.unloaded_any) RetryVersionsWithoutRoom();
      again_soon |= pass.unloaded_any;  // The next call frees what requests still hold now.
      if (!started_ && !model.watched && model.DefaultVersion() == 0) return false;
    }
  }
  owner_.FreeReleased();
  for (auto& [name, model] : snapshot_.models) {
    const std::vector<int64_t> wanted = model.WantedVersions(options_.keep_versions);
    for (auto& [number, version] : model.versions) {
      version.listed &= std::ranges::count(wanted, number) > 0;
      again_soon |= version.listed && version.state == VersionStatus::WAITING;
    }
    Publish(name);
    std::erase_if(model.versions, [](const auto& entry) {
      return entry.second.folder.empty() && entry.second.loaded == nullptr;
    });
  }
  std::erase_if(snapshot_.models, [](const auto& entry) {
    return entry.second.versions.empty() && !entry.second.disabled;
  });
  started_ = true;
  PublishTotals();
  return again_soon;
}

void Reconciler::ReadRepository() {
  if (options_.repository.empty()) return;
  absl::StatusOr<Listing> listing = ListRepository(options_.repository);
  std::set<std::string> problems;
  if (listing.ok()) {
    problems = std::move(listing->problems);
    for (const auto& [name, folders] : listing->models) {
      if (!snapshot_.models[name].watched)
        problems.insert(
            Cat("the repository's ", Quote(name), " is ignored: --model gives that name"));
    }
    for (auto& [name, model] : snapshot_.models) {
      if (model.watched && !listing->unreadable.contains(name) &&
          SetFolders(model, listing->models[name]))
        RetryVersionsWithoutRoom();
    }
  } else {
    problems = {Cat(listing.status().message(), "; the loaded models stay")};
  }
  for (const std::string& problem : problems) {
    if (!problems_.contains(problem)) Log(Level::kWarning, problem);
  }
  problems_ = std::move(problems);
}

void Reconciler::Execute(const Action& action, RunningPass& pass) {
  absl::Status status;
  switch (action.kind) {
    case Action::kCheckFiles:
      pass.version = action.version;
      pass.step = Pass::kChecked;
      CheckFiles(pass);
      return;
    case Action::kUnload:
      pass.unloaded_any = true;
      return UnloadVersion(action);
    case Action::kLoad:
      return FinishLoad(pass, pass.loader->Load(metrics_, outputs_));
    case Action::kRefuse:
      return FinishLoad(pass, pass.room);
    case Action::kPrepare:
      pass.step = Pass::kNeedsRoom;
      status = Prepare(pass);
      break;
    case Action::kVerify:
      pass.step = Pass::kVerified;
      status = pass.loader->VerifyTables();
      break;
    case Action::kEvict:
      UnloadVersion(action);
      break;
    case Action::kDrain:
      owner_.FreeReleased(std::chrono::milliseconds(100));
      break;
  }
  if (!status.ok()) return FinishLoad(pass, status);
  // The load is still under way, so find out whether it fits now.
  owner_.FreeReleased();
  snapshot_.draining = owner_.models().size() > LoadedVersions().size();
  pass.room = pass.loader->CheckRoom();
  if (pass.room.ok()) {
    pass.step = Pass::kFits;
  } else if (!absl::IsResourceExhausted(pass.room)) {
    FinishLoad(pass, pass.room);
  }
}

bool Reconciler::CheckFiles(const Pass& pass) {
  VersionState& version = Version(pass.model, pass.version);
  version.listed = true;
  if (!snapshot_.models.at(pass.model).watched) return false;
  std::string signature = FolderSignature(version.folder);
  if (signature == version.signature) return false;
  const bool is_loaded = version.loaded != nullptr && signature == version.loaded_signature;
  version.state = is_loaded ? VersionStatus::READY : VersionStatus::WAITING;
  version.error = absl::OkStatus();
  version.signature = std::move(signature);
  version.changed_at = options_.now();
  version.failures = 0;
  return true;
}

absl::Status Reconciler::Prepare(RunningPass& pass) {
  VersionState& version = Version(pass.model, pass.version);
  if (version.error.ok()) version.state = VersionStatus::LOADING;
  registry_.SetVersions(pass.model, ListVersions(snapshot_.models.at(pass.model)));
  LoadRequest request{pass.model,
                      pass.version,
                      version.folder,
                      options_.loader.engine,
                      options_.loader.memory_budget,
                      ready_ ? options_.background_threads : 0};
  request.stop = stop_;
  if (version.loaded != nullptr && version.loaded->follower != nullptr)
    request.served_sequence = version.loaded->follower->status().sequence();
  std::vector<const ServedModel*> staying = LoadedVersions();
  for (const Action& eviction : AllowedEvictions(snapshot_, pass))
    std::erase(staying, Version(eviction.model, eviction.version).loaded.get());
  return pass.loader.emplace(std::move(request), owner_).Prepare(staying);
}

void Reconciler::FinishLoad(RunningPass& pass, absl::StatusOr<ServedModel> result) {
  pass.step = Pass::kDone;
  pass.loader.reset();
  const absl::Status status = result.status();
  ModelHandle loaded = status.ok() ? owner_.Adopt(*std::move(result)) : nullptr;
  VersionState& version = Version(pass.model, pass.version);
  // If the files changed while they were read, the result may be a mixture, and is discarded.
  const bool valid = !CheckFiles(pass) && !stop_.stop_requested();
  if (valid && status.ok()) {
    version.state = VersionStatus::READY;
    version.error = absl::OkStatus();
    version.loaded = std::move(loaded);
    version.loaded_signature = version.signature;
    metrics_.CountLoad(pass.model, /*succeeded=*/true);
    // The previous default version has become a spare, which may be evicted.
    if (snapshot_.models.at(pass.model).WouldBeDefault(pass.version)) RetryVersionsWithoutRoom();
  } else if (valid) {
    RecordFailure(pass, status);
  }
  Publish(pass.model);
}

void Reconciler::RecordFailure(const Pass& pass, absl::Status error) {
  const ModelState& model = snapshot_.models.at(pass.model);
  VersionState& version = Version(pass.model, pass.version);
  // A timed retry may not evict, so its lack of room says nothing new about the files.
  if (!version.error.ok() && absl::IsResourceExhausted(error)) error = version.error;
  version.state = absl::IsResourceExhausted(error) ? VersionStatus::NO_ROOM : VersionStatus::FAILED;
  // It is normal for a spare version not to fit.
  const bool serious = version.state == VersionStatus::FAILED || model.WouldBeDefault(pass.version);
  if (serious) metrics_.CountLoad(pass.model, /*succeeded=*/false);
  // The caller of Start reports the errors that it returns.
  if (error != version.error && (started_ || model.watched)) {
    Log(serious ? Level::kError : Level::kInfo,
        Cat(VersionLabel(pass.model, pass.version), " is not loaded: ", error.message()));
  }
  version.retry_at = options_.now() + RetryDelay(error, version.failures++);
  version.error = std::move(error);
}

void Reconciler::UnloadVersion(const Action& action) {
  Log(Level::kInfo,
      Cat("unloading ", VersionLabel(action.model, action.version), " ", action.reason));
  VersionState& version = Version(action.model, action.version);
  version.loaded = nullptr;
  version.listed = version.state == VersionStatus::LOADING;
  if (version.state == VersionStatus::READY) version.state = VersionStatus::WAITING;
  Publish(action.model);
}

void Reconciler::RetryVersionsWithoutRoom() {
  for (auto& [name, model] : snapshot_.models) {
    for (auto& [number, version] : model.versions) {
      if (version.state == VersionStatus::NO_ROOM) ClearError(version);
    }
  }
}

std::vector<const ServedModel*> Reconciler::LoadedVersions() const {
  std::vector<const ServedModel*> loaded;
  for (const auto& [name, model] : snapshot_.models) {
    for (const auto& [number, version] : model.versions) {
      if (version.loaded != nullptr) loaded.push_back(version.loaded.get());
    }
  }
  return loaded;
}

void Reconciler::Publish(const std::string& name) {
  ModelState& model = snapshot_.models.at(name);
  registry_.SetVersions(name, ListVersions(model));
  std::vector<const ServedModel*> in_memory = owner_.models();
  std::erase_if(in_memory, [&](const ServedModel* each) { return each->name != name; });
  const TableCache tables(in_memory);
  std::map<std::string, size_t> by_device;
  const auto add = [&](const Home& home) { by_device[home.name()] = tables.table_bytes(home); };
  add({Home::kRam});
  for (uint32_t gpu = 0; gpu < options_.loader.engine.gpus.size(); ++gpu) add({Home::kGpu, gpu});
  metrics_.SetTableBytes(name, by_device);
  const bool serving = model.DefaultVersion() != 0;
  if (std::exchange(model.serving, serving) != serving && options_.on_serving)
    options_.on_serving(name, serving);
  PublishTotals();
}

void Reconciler::PublishTotals() {
  registry_.SetMemoryUsed(TableCache(owner_.models()).host_bytes());
  if (!started_ || stop_.stop_requested()) return;
  registry_.SetStarted();
  // One good model makes the server ready. So does an empty repository, unless it only looks empty
  // because its models are unreadable or misplaced.
  const auto serving = [](const auto& entry) { return entry.second.serving; };
  const bool ready = (snapshot_.models.empty() && problems_.empty()) ||
                     std::ranges::any_of(snapshot_.models, serving);
  if (std::exchange(ready_, ready) != ready && options_.on_serving) options_.on_serving("", ready);
}

absl::Status Reconciler::Start() {
  Reconcile(/*immediately=*/true);
  for (const auto& [name, model] : snapshot_.models) {
    if (!model.watched && !Version(name, 1).error.ok())
      return At(Version(name, 1).error, "model ", Quote(name));
  }
  return absl::OkStatus();
}

absl::Status Reconciler::Load(const std::string& name, int64_t number) {
  ReadRepository();
  absl::Status status =
      RunCommand(name, number, number == 0 ? VersionState::kNone : VersionState::kPin);
  if (status.ok()) status = CheckExists(name, number);
  if (!status.ok()) return status;
  if (number == 0) number = snapshot_.models.at(name).versions.begin()->first;
  const VersionState& version = Version(name, number);
  if (!version.error.ok()) return At(version.error, VersionLabel(name, number));
  if (version.loaded != nullptr) return absl::OkStatus();
  return absl::AbortedError(Cat(VersionLabel(name, number), " changed while it was being loaded"));
}

absl::Status Reconciler::Unload(const std::string& name, int64_t number) {
  absl::Status status = RunCommand(name, number, VersionState::kUnload);
  if (!status.ok() || !snapshot_.models.contains(name)) return status;
  const ModelState& model = snapshot_.models.at(name);
  for (const auto& [other, version] : model.versions) {
    if (!model.serving && model.IsEligible(version) && !version.error.ok())
      return At(version.error, "it is unloaded, but ", VersionLabel(name, other),
                " cannot take over, so none is served");
  }
  return absl::OkStatus();
}

absl::Status Reconciler::RunCommand(const std::string& name, int64_t number,
                                    VersionState::Command command) {
  if (auto status = CheckExists(name, number); !status.ok()) return status;
  ModelState& model = snapshot_.models.at(name);
  const bool unload = command == VersionState::kUnload;
  if (number == 0) model.disabled = unload;
  for (auto& [each, version] : model.versions) {
    if (number != 0 && each != number) continue;
    version.command = command;
    if (!unload) ClearError(version);
  }
  if (unload) RetryVersionsWithoutRoom();
  Reconcile(/*immediately=*/true);
  return absl::OkStatus();
}

absl::Status Reconciler::CheckExists(const std::string& name, int64_t number) const {
  const auto model = snapshot_.models.find(name);
  if (model == snapshot_.models.end() || model->second.versions.empty())
    return absl::NotFoundError(Cat("unknown model ", Quote(name)));
  if (number == 0 || model->second.versions.contains(number)) return absl::OkStatus();
  return absl::NotFoundError(Cat("model ", Quote(name), " has no version ", number));
}

}  // namespace sparch::server
