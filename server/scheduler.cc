#include "server/scheduler.h"

#include <algorithm>

#include "base/text.h"

namespace sparch::server {
namespace {

// After an online request, one slot stays reserved for the next one for this long.
constexpr std::chrono::seconds kReserveTime(1);
// A resumed batch job waits this long for online jobs, and then goes first.
constexpr std::chrono::seconds kMaxResumeDelay(1);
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
    ++LoadOf(ticket).jobs;
    LoadOf(ticket).bytes += ticket.bytes;
    LaneOf(ticket).queue.push_back({&job, ticket});
    return RunWhileSlotsAreFree(lock);
  }
  const Load& online = online_.loads[ticket.may_wait ? 1 : 0];
  const Load& batch = batch_.loads[ticket.may_wait ? 1 : 0];
  const absl::Status full = absl::ResourceExhaustedError(
      Cat("the server is overloaded: it holds ", online.jobs, " online and ", batch.jobs,
          " batch requests, of ", FormatBytes(online.bytes + batch.bytes),
          ticket.may_wait ? ", for models with tables on SSD or in Redis" : ""));
  lock.Without([&] { job.Drop(full); });
}

void Scheduler::Finished(const Ticket& ticket) {
  const MutexLock lock(mutex_);
  Release(ticket);
}

void Scheduler::Resume(const Ticket& ticket, std::function<void()> task) {
  const MutexLock lock(mutex_);
  Lane& lane = LaneOf(ticket);
  if (lane.resumed.empty()) lane.resumed_wait_start = options_.now();
  lane.resumed.push_back({&ticket, std::move(task)});
  // Otherwise the thread that frees a slot runs it. The lock keeps the job from finishing, and so
  // the server from shutting down, during the call.
  if (NextLane() != nullptr) options_.wake_thread();
}

void Scheduler::RunWaiting() {
  MutexLock lock(mutex_);
  RunWhileSlotsAreFree(lock);
}

void Scheduler::Release(const Ticket& ticket) {
  --LoadOf(ticket).jobs;
  LoadOf(ticket).bytes -= ticket.bytes;
}

Scheduler::Depth Scheduler::depth() const {
  const MutexLock lock(mutex_);
  Depth depth{online_.queue.size() + online_.resumed.size(),
              batch_.queue.size() + batch_.resumed.size()};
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
  const size_t kind = ticket.may_wait ? 1 : 0;
  const Load& online = online_.loads[kind];
  const Load& batch = batch_.loads[kind];
  const size_t max_jobs = options_.max_queued_jobs >> kind;
  const size_t max_bytes = options_.max_queued_bytes >> kind;
  if (ticket.priority == Priority::kOnline && online.jobs < slots) return true;
  if (ticket.priority == Priority::kBatch &&
      !fits(batch.jobs, batch.bytes, std::min(max_jobs / 2, kBatchJobsPerSlot * slots),
            max_bytes / 2)) {
    return false;
  }
  return fits(online.jobs + batch.jobs, online.bytes + batch.bytes, max_jobs, max_bytes);
}

Scheduler::Lane* Scheduler::NextLane() {
  if (online_.running + batch_.running == options_.slots) return nullptr;
  const bool overdue = !batch_.resumed.empty() && batch_.running == 0 &&
                       options_.now() - batch_.resumed_wait_start >= kMaxResumeDelay;
  if (!online_.empty() && !overdue) return &online_;
  if (batch_.empty()) return nullptr;
  const bool reserved = last_online_ > options_.now() - kReserveTime;
  return reserved && batch_.running >= std::max(options_.slots - 1, 1) ? nullptr : &batch_;
}

void Scheduler::DropStale(Lane& lane, MutexLock& lock) {
  // Such a task only fails its request and frees its memory, so it needs no slot.
  while (!lane.resumed.empty() && !lane.resumed.front().ticket->context.Check().ok())
    RunResumed(lane, lock);
  while (!lane.queue.empty()) {
    const Queued first = lane.queue.front();
    const absl::Status status = CheckWorthRunning(first.ticket, lane.queue.size() > 1);
    if (status.ok()) return;
    lane.queue.pop_front();
    Release(first.ticket);
    lock.Without([&] { first.job->Drop(status); });
  }
}

void Scheduler::RunResumed(Lane& lane, MutexLock& lock) {
  const std::function<void()> task = std::move(lane.resumed.front().task);
  lane.resumed.pop_front();
  lock.Without(task);
  lane.resumed_wait_start = options_.now();
}

void Scheduler::RunWhileSlotsAreFree(MutexLock& lock) {
  while (true) {
    DropStale(online_, lock);
    DropStale(batch_, lock);
    Lane* lane = NextLane();
    if (lane == nullptr) return;
    ++lane->running;
    if (lane->resumed.empty()) {
      Job* job = lane->queue.front().job;
      lane->queue.pop_front();
      lock.Without([&] { job->Run(); });
    } else {
      RunResumed(*lane, lock);
    }
    --lane->running;
  }
}

}  // namespace sparch::server
