#include "server/models/manager.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <set>
#include <thread>

#include "base/status.h"
#include "server/models/follower.h"
#include "server/models/version_keeper.h"
#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/plan/plan.h"

namespace sparch::server {
namespace {

// A request that wakes takes the core from this thread, and from those that it starts. It still
// gets a tenth of a busy core, so that a rollback works under overload. Best effort.
void YieldToRequests() {
  const sched_param none{};
  sched_setscheduler(0, SCHED_BATCH, &none);
  const auto thread = static_cast<id_t>(gettid());
  setpriority(PRIO_PROCESS, thread, getpriority(PRIO_PROCESS, thread) + 10);
}

// On a thread of its own, so that a long load delays no update; and at the usual priority, because
// requests wait while one is applied.
void FollowUpdates(const Registry& registry, const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kTurn(100);
  while (!stop.stop_requested()) {
    bool behind = false;
    for (const ModelHandle& model : registry.List()) {
      // The status has any other error, and the next turn tries again.
      if (model->follower != nullptr)
        behind |=
            absl::IsDeadlineExceeded(model->follower->Poll(stop, Context::Clock::now() + kTurn));
    }
    if (!behind) std::this_thread::sleep_for(kTurn);
  }
}

class ManagerThread final : public Manager {
 public:
  ManagerThread(Options options, Registry& registry, Metrics& metrics, OutputAllocator& outputs)
      : options_(std::move(options)),
        keeper_(options_, registry, metrics, outputs),
        follow_thread_([&registry](const std::stop_token& stop) { FollowUpdates(registry, stop); }),
        thread_([this](const std::stop_token& stop) { Run(stop); }) {}

  std::shared_future<absl::Status> started() const override { return started_; }

  std::future<absl::Status> Load(const std::string& name, int64_t version) override {
    return Enqueue({true, name, version});
  }
  std::future<absl::Status> Unload(const std::string& name, int64_t version) override {
    return Enqueue({false, name, version});
  }

 private:
  struct Command {
    bool load;
    std::string name;
    int64_t version;
    std::promise<absl::Status> outcome;
  };

  static constexpr size_t kMaxCommands = 64;

  std::future<absl::Status> Enqueue(Command command) {
    std::future<absl::Status> outcome = command.outcome.get_future();
    const MutexLock lock(mutex_);
    if (commands_.size() == kMaxCommands) {
      command.outcome.set_value(absl::ResourceExhaustedError("too many commands are waiting"));
    } else {
      commands_.push_back(std::move(command));
      wake_.notify_one();
    }
    return outcome;
  }

  void Run(const std::stop_token& stop) {
    const std::stop_callback waker(stop, [this] {
      const MutexLock lock(mutex_);
      wake_.notify_one();
    });
    bool settling = keeper_.Reconcile(/*at_once=*/true, stop);
    const absl::Status outcome = keeper_.FoldersOutcome();
    start_.set_value(outcome);
    if (!outcome.ok()) return;
    YieldToRequests();
    while (!stop.stop_requested()) {
      std::vector<Command> commands;
      {
        MutexLock lock(mutex_);
        if (commands_.empty() && !stop.stop_requested()) {
          lock.WaitFor(wake_, settling ? std::min(options_.settle_time, options_.poll_interval)
                                       : options_.poll_interval);
        }
        commands.swap(commands_);
      }
      for (Command& command : commands) command.outcome.set_value(Obey(command, stop));
      settling = keeper_.Reconcile(/*at_once=*/false, stop);
    }
  }

  absl::Status Obey(const Command& command, const std::stop_token& stop) {
    absl::Status status = command.load ? keeper_.Request(command.name, command.version)
                                       : keeper_.Withhold(command.name, command.version);
    if (!status.ok()) return status;
    keeper_.Reconcile(/*at_once=*/true, stop);
    return command.load ? keeper_.Outcome(command.name, command.version)
                        : keeper_.FallbackOutcome(command.name);
  }

  const Options options_;
  VersionKeeper keeper_;
  std::promise<absl::Status> start_;
  const std::shared_future<absl::Status> started_ = start_.get_future();
  Mutex mutex_;
  std::condition_variable wake_;
  std::vector<Command> commands_ ABSL_GUARDED_BY(mutex_);
  // Last, so that they end first.
  std::jthread follow_thread_;
  std::jthread thread_;
};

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
  return std::make_unique<ManagerThread>(std::move(options), registry, metrics, outputs);
}

}  // namespace sparch::server
