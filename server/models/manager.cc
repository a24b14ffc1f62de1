#include "server/models/manager.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/status.h"
#include "server/models/follower.h"
#include "server/models/reconciler.h"
#include "server/models/repository.h"
#include "sparse_arch/plan/plan.h"

namespace sparch::server {
namespace {

// Lets requests preempt this thread and those that it starts, if the system allows. The thread
// still gets a tenth of a busy core, so that a rollback works under overload.
void LowerThreadPriority() {
  const sched_param none{};
  sched_setscheduler(0, SCHED_BATCH, &none);
  const auto thread = static_cast<id_t>(gettid());
  setpriority(PRIO_PROCESS, thread, getpriority(PRIO_PROCESS, thread) + 10);
}

// This has its own thread so that a long load delays no update. That thread keeps the normal
// priority, because requests wait while an update is applied.
void FollowUpdates(const Registry& registry, const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kTimeSlice(100);
  while (!stop.stop_requested()) {
    bool behind = false;
    for (const ModelHandle& model : registry.List()) {
      if (model->follower == nullptr) continue;
      // Any other error shows in the version's status, and the next poll tries again.
      behind |=
          absl::IsDeadlineExceeded(model->follower->Poll(stop, Context::Clock::now() + kTimeSlice));
    }
    if (!behind) std::this_thread::sleep_for(kTimeSlice);
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Manager>> Manager::Start(Options options, Registry& registry,
                                                        Metrics& metrics,
                                                        OutputAllocator& outputs) {
  std::set<std::string> names;
  for (const std::string& folder : options.folders) {
    const std::string name = ModelName(folder);
    if (auto status = CheckName("model", name); !status.ok()) return At(status, Quote(folder));
    if (!names.insert(name).second)
      return absl::AlreadyExistsError(Cat("two model folders are named ", Quote(name)));
  }
  if (!options.repository.empty()) {
    if (auto status = ListRepository(options.repository).status(); !status.ok())
      return At(status, "--model-repository");
  }
  return std::unique_ptr<Manager>(new Manager(std::move(options), registry, metrics, outputs));
}

Manager::Manager(Options options, Registry& registry, Metrics& metrics, OutputAllocator& outputs)
    : options_(std::move(options)),
      reconciler_(new Reconciler(options_, registry, metrics, outputs, stop_.get_token())),
      update_thread_(FollowUpdates, std::cref(registry), stop_.get_token()),
      load_thread_([this] { Run(); }) {}

Manager::~Manager() {
  const MutexLock lock(mutex_);
  stop_.request_stop();
  wake_.notify_one();
}

std::future<absl::Status> Manager::Load(const std::string& name, int64_t version) {
  return Enqueue(Command([=, this] { return reconciler_->Load(name, version); }));
}

std::future<absl::Status> Manager::Unload(const std::string& name, int64_t version) {
  return Enqueue(Command([=, this] { return reconciler_->Unload(name, version); }));
}

std::future<absl::Status> Manager::Enqueue(Command command) {
  constexpr size_t kMaxCommands = 64;
  const MutexLock lock(mutex_);
  if (commands_.size() == kMaxCommands) {
    std::promise<absl::Status> refusal;
    refusal.set_value(absl::ResourceExhaustedError("too many commands are waiting"));
    return refusal.get_future();
  }
  wake_.notify_one();
  return commands_.emplace_back(std::move(command)).get_future();
}

void Manager::Run() {
  start_.set_value(reconciler_->Start());
  if (!started_.get().ok()) return;
  LowerThreadPriority();
  const auto short_interval = std::min(options_.settle_time, options_.poll_interval);
  for (bool soon = true; !stop_.stop_requested();
       soon = reconciler_->Reconcile(/*immediately=*/false)) {
    std::vector<Command> commands;
    {
      MutexLock lock(mutex_);
      if (commands_.empty() && !stop_.stop_requested())
        lock.WaitFor(wake_, soon ? short_interval : options_.poll_interval);
      commands.swap(commands_);
    }
    for (Command& command : commands) command();
  }
}

}  // namespace sparch::server
