#include "server/models/update_poller.h"

#include <optional>

#include "server/models/follower.h"

namespace sparch::server {
namespace {

constexpr int kUpdateThreads = 16;
constexpr std::chrono::milliseconds kTick(100);
// Beyond this many mutable versions they take turns, so that an idle server stays idle.
constexpr size_t kPollsPerTick = 100;

}  // namespace

void UpdatePoller::Run(const std::stop_token& stop) {
  std::optional<WorkQueue> workers;
  for (size_t turn = 0; !stop.stop_requested(); std::this_thread::sleep_for(kTick)) {
    std::vector<ModelHandle> models = registry_.List();
    std::erase_if(models, [](const ModelHandle& model) { return model->follower == nullptr; });
    if (!models.empty() && !workers) workers.emplace(kUpdateThreads);
    for (size_t i = 0; i < std::min(models.size(), kPollsPerTick); ++i) {
      const ModelHandle& model = models[turn++ % models.size()];
      const MutexLock lock(mutex_);
      if (busy_.insert(model->follower.get()).second) Enqueue(*workers, model, stop);
    }
  }
}

void UpdatePoller::Enqueue(WorkQueue& workers, const ModelHandle& model,
                           const std::stop_token& stop) {
  // A version that is unloaded meanwhile is not kept in memory for its turn.
  workers.Add(
      [this, &workers, stop, weak = std::weak_ptr(model), follower = model->follower.get()] {
        // Any other error shows in the version's status, and the next poll tries again.
        const ModelHandle held = weak.lock();
        if (held != nullptr &&
            absl::IsDeadlineExceeded(follower->Poll(stop, Context::Clock::now() + kTick)))
          return Enqueue(workers, held, stop);
        const MutexLock lock(mutex_);
        busy_.erase(follower);
      });
}

}  // namespace sparch::server
