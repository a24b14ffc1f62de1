#include "server/models/manager.h"

#include "base/status.h"
#include "base/thread_priority.h"
#include "server/models/reconciler.h"
#include "server/models/repository.h"
#include "sparse_arch/plan/plan.h"

namespace sparch::server {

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
      reconciler_(new Reconciler(options_, registry, metrics, outputs, [this] { Wake(); })),
      updates_(registry),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

Manager::~Manager() {
  thread_.request_stop();
  Wake();
}

std::future<absl::Status> Manager::Load(const std::string& name, int64_t version) {
  return Enqueue({&Reconciler::Load, name, version});
}

std::future<absl::Status> Manager::Unload(const std::string& name, int64_t version) {
  return Enqueue({&Reconciler::Unload, name, version});
}

std::future<absl::Status> Manager::Enqueue(Command command) {
  std::future<absl::Status> outcome = command.reply.get_future();
  {
    const MutexLock lock(mutex_);
    if (Reconciler::AdmitCommand(commands_.size(), command.reply))
      commands_.push_back(std::move(command));
  }
  Wake();
  return outcome;
}

void Manager::Wake() {
  const MutexLock lock(mutex_);
  woken_ = true;
  wake_.notify_one();
}

std::vector<Manager::Command> Manager::Wait(std::chrono::steady_clock::duration timeout) {
  MutexLock lock(mutex_);
  if (!woken_) lock.WaitFor(wake_, timeout);
  woken_ = false;
  return std::exchange(commands_, {});
}

void Manager::Run(const std::stop_token& stop) {
  using Clock = std::chrono::steady_clock;
  Clock::time_point polled = Clock::now();
  for (bool starting = true; !stop.stop_requested();) {
    reconciler_->Advance();
    if (const std::optional<absl::Status>& start = reconciler_->start(); starting && start) {
      starting = false;
      start_.set_value(*start);
      if (!start->ok()) return;
      // Loads inherit this. They keep a tenth of a busy core, so a rollback works under overload.
      SetLowPriority(10);
    }
    const Clock::time_point next_poll =
        polled + (reconciler_->poll_soon() ? std::min(options_.settle_time, options_.poll_interval)
                                           : options_.poll_interval);
    for (Command& command : Wait(next_poll - Clock::now()))
      (*reconciler_.*command.run)(command.name, command.version, std::move(command.reply));
    if (Clock::now() < next_poll) continue;
    reconciler_->Poll(/*immediately=*/false);
    polled = Clock::now();
  }
}

}  // namespace sparch::server
