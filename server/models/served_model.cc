#include "server/models/served_model.h"

#include <malloc.h>

#include "base/text.h"

namespace sparch::server {

std::string VersionLabel(const std::string& name, int64_t version) {
  return Cat("model ", Quote(name), " version ", version);
}

ModelOwner::~ModelOwner() {
  while (!models_.empty()) FreeReleased(std::chrono::seconds(1));
}

ModelHandle ModelOwner::Adopt(ServedModel model) {
  const auto release = [this](const ServedModel* released) {
    const MutexLock lock(mutex_);
    released_.emplace_back(released);
    release_.notify_one();
  };
  return {models_.emplace_back(new ServedModel(std::move(model))), release};
}

void ModelOwner::FreeReleased(std::chrono::milliseconds timeout) {
  std::vector<std::unique_ptr<const ServedModel>> released;
  {
    MutexLock lock(mutex_);
    if (released_.empty() && timeout.count() > 0) lock.WaitFor(release_, timeout);
    released.swap(released_);
  }
  [[maybe_unused]] const bool used_malloc = std::ranges::any_of(released, &ServedModel::own_bytes);
  for (const auto& model : released) std::erase(models_, model.get());
  released.clear();
#ifdef __GLIBC__
  // Tables go straight back to the system, but malloc would keep id maps and heads.
  if (used_malloc) malloc_trim(0);
#endif
}

}  // namespace sparch::server
