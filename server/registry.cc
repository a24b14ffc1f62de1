#include "server/registry.h"

#include "base/status.h"
#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/golden/golden.h"
#include "sparse_arch/plan/plan.h"

namespace sparch::server {

absl::StatusOr<ModelHandle> Registry::Load(const std::string& folder) {
  auto model = std::make_shared<ServedModel>(ServedModel{ModelName(folder), 1});
  if (auto status = CheckName("model", model->name); !status.ok()) return At(status, Quote(folder));
  absl::StatusOr<std::unique_ptr<Engine>> engine = Engine::Load(folder, options_);
  if (!engine.ok()) return At(engine.status(), "model ", Quote(model->name));
  model->engine = *std::move(engine);
  const absl::StatusOr<std::vector<KeyError>> errors = ReplayGolden(*model->engine);
  if (auto status = errors.ok() ? CheckKeyErrors(*errors) : errors.status(); !status.ok()) {
    return At(status, "model ", Quote(model->name));
  }

  const MutexLock lock(mutex_);
  if (models_.contains(model->name)) {
    return absl::AlreadyExistsError(Cat("two model folders are named ", Quote(model->name)));
  }
  model->metrics = metrics_.AddModel(model->name, model->version, *model->engine, device_);
  return models_[model->name] = model;
}

absl::StatusOr<ModelHandle> Registry::Find(std::string_view name, int64_t version) const {
  const MutexLock lock(mutex_);
  const auto found = models_.find(name);
  if (found == models_.end()) {
    std::string names;
    for (auto other = models_.begin(); other != models_.end() && names.size() < 200; ++other) {
      names += Cat(names.empty() ? "" : ", ", Quote(other->first));
    }
    return absl::NotFoundError(Cat("unknown model ", Quote(name), "; this server has ", names));
  }
  const ModelHandle& model = found->second;
  if (version != 0 && version != model->version) {
    return absl::NotFoundError(
        Cat("model ", Quote(name), " has no version ", version, ", only ", model->version));
  }
  return model;
}

std::vector<ModelHandle> Registry::List() const {
  const MutexLock lock(mutex_);
  std::vector<ModelHandle> models;
  models.reserve(models_.size());
  for (const auto& [name, model] : models_) models.push_back(model);
  return models;
}

}  // namespace sparch::server
