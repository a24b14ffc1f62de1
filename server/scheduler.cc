#include "server/scheduler.h"

#include <algorithm>

#include "base/text.h"

namespace sparch::server {
namespace {

// How long after an online request a slot stays reserved for the next.
constexpr std::chrono::seconds kReserveTime(1);
// A device takes work in order, so this also bounds what an online request finds ahead of it there.
constexpr size_t kBatchJobsPerSlot = 16;

// Under a backlog, a job that has waited for most of its time would finish after its caller has
// left, and make those behind it just as late.
absl::Status CheckWorthRunning(const Scheduler::Ticket& ticket, bool backlog) {
  if (auto status = ticket.context.Check(); !status.ok()) return status;
  const auto deadline = ticket.context.deadline;
  if (!backlog || deadline == Scheduler::Clock::time_point::max() ||
      deadline - Scheduler::Clock::now() >= (deadline - ticket.arrival) / 4) {
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(
      "the server is overloaded: the request waited for three quarters of its deadline");
}

}  // namespace

void Scheduler::Submit(Job& job, const Ticket& ticket) {
  MutexLock lock(mutex_);
  if (ticket.priority == Priority::kOnline) last_online_ = ticket.arrival;
  if (!HasRoom(ticket)) {
    DropStale(online_, lock);
    DropStale(batch_, lock);
  }
  if (HasRoom(ticket)) {
    Lane& lane = LaneOf(ticket);
    ++lane.jobs;
    lane.bytes += ticket.bytes;
    lane.queue.push_back({&job, ticket});
    return RunWhatMay(lock);
  }
  const absl::Status full = absl::ResourceExhaustedError(
      Cat("the server is overloaded: it holds ", online_.jobs, " online and ", batch_.jobs,
          " batch requests, of ", FormatBytes(online_.bytes + batch_.bytes)));
  lock.Without([&] { job.Drop(full); });
}

void Scheduler::Finished(const Ticket& ticket) {
  const MutexLock lock(mutex_);
  Lane& lane = LaneOf(ticket);
  --lane.jobs;
  lane.bytes -= ticket.bytes;
}

Scheduler::Depth Scheduler::depth() const {
  const MutexLock lock(mutex_);
  Depth depth{online_.queue.size(), batch_.queue.size()};
  for (const Lane* lane : {&online_, &batch_}) {
    for (const Queued& queued : lane->queue) depth.bytes += queued.ticket.bytes;
  }
  return depth;
}

bool Scheduler::HasRoom(const Ticket& ticket) const {
  const auto slots = static_cast<size_t>(options_.slots);
  // A request that can start at once is not measured against the queue.
  const auto fits = [&](size_t jobs, size_t bytes, size_t max_jobs, size_t max_bytes) {
    return jobs < slots || (jobs - slots < max_jobs && bytes + ticket.bytes <= max_bytes);
  };
  if (ticket.priority == Priority::kOnline && online_.jobs < slots) return true;
  if (ticket.priority == Priority::kBatch &&
      !fits(batch_.jobs, batch_.bytes,
            std::min(options_.max_queued_jobs / 2, kBatchJobsPerSlot * slots),
            options_.max_queued_bytes / 2)) {
    return false;
  }
  return fits(online_.jobs + batch_.jobs, online_.bytes + batch_.bytes, options_.max_queued_jobs,
              options_.max_queued_bytes);
}

Scheduler::Lane* Scheduler::NextLane() {
  if (online_.running + batch_.running == options_.slots) return nullptr;
  if (!online_.queue.empty()) return &online_;
  if (batch_.queue.empty()) return nullptr;
  const bool reserved = last_online_ > Clock::now() - kReserveTime;
  return reserved && batch_.running >= std::max(options_.slots - 1, 1) ? nullptr : &batch_;
}

void Scheduler::DropStale(Lane& lane, MutexLock& lock) {
  while (!lane.queue.empty()) {
    const Queued first = lane.queue.front();
    const absl::Status status = CheckWorthRunning(first.ticket, lane.queue.size() > 1);
    if (status.ok()) return;
    lane.queue.pop_front();
    --lane.jobs;
    lane.bytes -= first.ticket.bytes;
    lock.Without([&] { first.job->Drop(status); });
  }
}

void Scheduler::RunWhatMay(MutexLock& lock) {
  while (true) {
    DropStale(online_, lock);
    DropStale(batch_, lock);
    Lane* lane = NextLane();
    if (lane == nullptr) return;
    Job* job = lane->queue.front().job;
    lane->queue.pop_front();
    ++lane->running;
    lock.Without([&] { job->Run(); });
    --lane->running;
  }
}

}  // namespace sparch::server
