#include "sparse_arch/executors/cuda/launch_queue.h"

#include <algorithm>
#include <chrono>

#include "base/status.h"
#include "sparse_arch/memory/out_of_memory.h"

namespace sparch::cuda {
namespace {

// A request that waits has its deadline and its cancellation checked this often.
constexpr std::chrono::milliseconds kCheckInterval(5);

// A completion callback may submit more work. It must not block on a queue that its thread drains.
thread_local bool is_queue_thread = false;

}  // namespace

std::shared_ptr<LaunchQueue> LaunchQueue::Start(GpuOptions options,
                                                std::vector<std::unique_ptr<Slot>> slots) {
  std::shared_ptr<LaunchQueue> queue(new LaunchQueue(std::move(options), std::move(slots)));
  // Each slot has two threads, so that it can start a launch while the last one's callbacks run.
  for (int i = 0; i < 2 * queue->options_.slots; ++i) {
    // Reserving here means that even the thread's first launch allocates nothing.
    Scratch scratch;
    scratch.jobs.reserve(queue->options_.max_waiting);
    scratch.works.reserve(queue->options_.max_waiting);
    queue->threads_.emplace_back(&LaunchQueue::RunThread, queue, std::move(scratch));
  }
  return queue;
}

void LaunchQueue::Stop() {
  MutexLock lock(mutex_);
  stopping_ = true;
  can_launch_.notify_all();
  lock.Without([this] {
    for (std::thread& thread : threads_) {
      if (thread.get_id() == std::this_thread::get_id()) thread.detach();
      if (thread.joinable()) thread.join();
    }
  });
  free_slots_.clear();
}

void LaunchQueue::Submit(const Work& work, const Context& context, Done done) {
  absl::Status status = CatchOutOfMemory([&] { return Enqueue(work, context, done); });
  if (!status.ok()) done(std::move(status));
}

absl::Status LaunchQueue::Enqueue(const Work& work, const Context& context, Done& done) {
  const LaunchSize size = Packer::Measure(work);
  if (size.input_bytes() > options_.max_input_bytes) {
    return Invalid("on the GPU the request's ids, counted once for each lookup, take ",
                   OverLimit(size.input_bytes(), options_.max_input_bytes));
  }
  MutexLock lock(mutex_);
  Lane& lane = context.priority == Context::Priority::kOnline ? online_ : batch_;
  while (lane.waiting.size() >= options_.max_waiting && !is_queue_thread) {
    lock.WaitFor(not_full_, kCheckInterval);
    absl::Status status;
    lock.Without([&] { status = context.Checkpoint(); });
    if (!status.ok()) return status;
  }
  lane.waiting.push_back({&work, &context, size});
  lane.waiting.back().done = std::move(done);
  can_launch_.notify_one();
  return absl::OkStatus();
}

void LaunchQueue::RunThread(Scratch scratch) {
  is_queue_thread = true;
  MutexLock lock(mutex_);
  while (!stopping_ || has_waiting()) {
    TakeFailedJobs(scratch.jobs);
    if (Lane* lane = NextLane(); lane != nullptr && scratch.jobs.empty())
      LaunchNext(*lane, scratch, lock);
    if (!scratch.jobs.empty()) {
      if (has_waiting()) can_launch_.notify_one();
      lock.Without([&] {
        for (Job& job : scratch.jobs) job.done(std::move(job.status));
        scratch.jobs.clear();
      });
    } else if (has_waiting()) {
      lock.WaitFor(can_launch_, kCheckInterval);
    } else {
      lock.Wait(can_launch_);
    }
  }
  can_launch_.notify_all();
}

LaunchQueue::Lane* LaunchQueue::NextLane() {
  if (free_slots_.empty()) return nullptr;
  const bool batch_may_launch =
      !batch_.waiting.empty() && batch_.launches < std::max(options_.slots - 1, 1);
  if (batch_may_launch && (online_.waiting.empty() || online_turns_ >= kMaxOnlineTurns))
    return &batch_;
  return online_.waiting.empty() ? nullptr : &online_;
}

void LaunchQueue::TakeFailedJobs(std::vector<Job>& jobs) {
  for (Lane* lane : {&online_, &batch_}) {
    for (auto job = lane->waiting.begin();
         job != lane->waiting.end() && jobs.size() < options_.max_waiting;) {
      job->status = broken_;
      job->status.Update(CatchOutOfMemory([&] { return job->context->Check(); }));
      if (job->status.ok()) {
        ++job;
        continue;
      }
      jobs.push_back(std::move(*job));
      job = lane->waiting.erase(job);
      not_full_.notify_all();
    }
  }
}

void LaunchQueue::LaunchNext(Lane& lane, Scratch& scratch, MutexLock& lock) {
  LaunchSize total;
  scratch.works.clear();
  for (Job& job : lane.waiting) {
    LaunchSize larger = total;
    larger += job.size;
    const bool fits = larger.input_bytes() <= options_.slot_input_bytes &&
                      larger.output_bytes <= options_.slot_output_bytes &&
                      scratch.jobs.size() < options_.max_waiting;
    if (!fits && !scratch.jobs.empty()) break;
    total = larger;
    scratch.works.push_back(job.work);
    scratch.jobs.push_back(std::move(job));
  }
  lane.waiting.erase(lane.waiting.begin(), lane.waiting.begin() + std::ssize(scratch.jobs));
  not_full_.notify_all();
  const bool batch_starves = !batch_.waiting.empty() && batch_.launches == 0;
  online_turns_ = &lane == &online_ && batch_starves ? online_turns_ + 1 : 0;

  std::unique_ptr<Slot> slot = std::move(free_slots_.back());
  free_slots_.pop_back();
  ++lane.launches;
  if (has_waiting()) can_launch_.notify_one();
  lock.Without([&] {
    absl::Status status = CatchOutOfMemory([&] { return slot->Run(scratch.works, total); });
    if (!status.ok()) status = CatchOutOfMemory([&] { return Recover(*slot, status); });
    for (Job& job : scratch.jobs) job.status = status;
  });
  --lane.launches;
  free_slots_.push_back(std::move(slot));
}

absl::Status LaunchQueue::Recover(const Slot& slot, absl::Status failure) {
  const absl::Status sticky = slot.Synchronize();
  if (sticky.ok()) return failure;
  absl::Status broken = absl::UnavailableError(Cat(
      "GPU ", options_.device, " has failed, and the process must restart: ", sticky.message()));
  bool first = false;
  {
    const MutexLock lock(mutex_);
    first = broken_.ok();
    broken_.Update(broken);
  }
  if (first && options_.on_broken) options_.on_broken(broken);
  return broken;
}

}  // namespace sparch::cuda
