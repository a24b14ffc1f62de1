#include "sparse_arch/executors/cuda/launch_queue.h"

#include "base/status.h"

namespace sparch::cuda {
namespace {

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
  const LaunchSize size = Packer::Measure(work);
  if (size.input_bytes() > options_.max_input_bytes) {
    return done(Invalid("on the GPU the request's ids, counted once for each lookup, take ",
                        OverLimit(size.input_bytes(), options_.max_input_bytes)));
  }
  MutexLock lock(mutex_);
  while (waiting_.size() >= options_.max_waiting && !is_queue_thread) lock.Wait(not_full_);
  waiting_.push_back({&work, &context, size, std::move(done)});
  if (!free_slots_.empty()) can_launch_.notify_one();
}

void LaunchQueue::RunThread(Scratch scratch) {
  is_queue_thread = true;
  MutexLock lock(mutex_);
  while (!stopping_ || !waiting_.empty()) {
    if (waiting_.empty() || free_slots_.empty()) {
      lock.Wait(can_launch_);
      continue;
    }
    std::unique_ptr<Slot> slot = std::move(free_slots_.back());
    free_slots_.pop_back();
    TakeJobs(scratch.jobs);
    lock.Without([&] { RunJobs(*slot, scratch); });
    free_slots_.push_back(std::move(slot));
    if (!waiting_.empty()) can_launch_.notify_one();
    lock.Without([&] {
      for (Job& job : scratch.jobs) job.done(std::move(job.status));
      scratch.jobs.clear();
    });
  }
  can_launch_.notify_all();
}

void LaunchQueue::TakeJobs(std::vector<Job>& jobs) {
  LaunchSize total;
  for (Job& job : waiting_) {
    total += job.size;
    const bool fits = total.input_bytes() <= options_.slot_input_bytes &&
                      total.output_bytes <= options_.slot_output_bytes;
    if (!fits && !jobs.empty()) break;
    job.status = broken_;
    jobs.push_back(std::move(job));
  }
  waiting_.erase(waiting_.begin(), waiting_.begin() + std::ssize(jobs));
  not_full_.notify_all();
  if (!waiting_.empty() && !free_slots_.empty()) can_launch_.notify_one();
}

void LaunchQueue::RunJobs(Slot& slot, Scratch& scratch) {
  LaunchSize total;
  scratch.works.clear();
  for (Job& job : scratch.jobs) {
    job.status.Update(job.context->Check());
    if (!job.status.ok()) continue;
    scratch.works.push_back(job.work);
    total += job.size;
  }
  if (scratch.works.empty()) return;
  absl::Status status = slot.Run(scratch.works, total);
  if (status.ok()) return;
  status = Recover(slot, std::move(status));
  for (Job& job : scratch.jobs) job.status.Update(status);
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
