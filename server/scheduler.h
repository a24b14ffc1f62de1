#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "sparch/context.h"

namespace sparch::server {

using Priority = Context::Priority;

// Lets a fixed number of jobs run at once, and keeps a bounded queue of the rest.
//
// It has no threads. A job runs on the thread that submits it if a slot is free, so an idle server
// has no hand-off; otherwise on the thread that frees a slot. With more submitting threads than
// slots, one is always left to read the network and refuse what does not fit. Thread-safe.
//
// A job that has to wait for a store, a GPU or an update gives up its slot, and later asks for one
// again through Resume. It then goes before the new jobs of its priority.
//
// A resumed batch job may hold memory, or hold up an update. So while online jobs fill every slot,
// one such job a second still gets to run.
//
// Batch jobs start only when no online job waits, leave a slot free while there is online traffic,
// and get at most half of the queue. Jobs that may wait for a store are counted apart, against half
// as much, so that a slow store crowds out no other job.
class Scheduler {
 public:
  using Clock = Context::Clock;

  struct Ticket {
    Priority priority = Priority::kOnline;
    size_t bytes = 0;
    Clock::time_point arrival;
    Context context;
    bool may_wait = false;  // for a store
  };

  class Job {
   public:
    // The job holds a slot until Run returns. It counts against the queue's limits until it calls
    // Finished, which is later if it has to wait.
    virtual void Run() = 0;
    // Called instead of Run if there is no room, or if the job is no longer wanted.
    virtual void Drop(const absl::Status& why) = 0;

   protected:
    virtual ~Job() = default;
  };

  struct Options {
    int slots = 1;
    // These two limits are in addition to one job for each slot.
    size_t max_queued_jobs = 512;
    size_t max_queued_bytes = size_t{1} << 30;
    // Makes an idle thread call RunWaiting soon. It must not block or call the scheduler itself.
    std::function<void()> wake_thread;
    std::function<Clock::time_point()> now = Clock::now;  // tests replace it
  };

  // Counts the jobs that wait for a slot.
  struct Depth {
    size_t online = 0;
    size_t batch = 0;
    size_t bytes = 0;
  };

  explicit Scheduler(Options options) : options_(std::move(options)) {}

  // Calls one of the job's methods once, now or later.
  void Submit(Job& job, const Ticket& ticket);
  void Finished(const Ticket& ticket);

  // Queues the rest of a job that has waited. It never runs on the calling thread, and is never
  // refused. `ticket` must stay valid until then.
  void Resume(const Ticket& ticket, std::function<void()> task);
  // Runs waiting jobs on the calling thread for as long as a slot is free for one.
  void RunWaiting();

  Depth depth() const;

 private:
  struct Queued {
    Job* job;
    Ticket ticket;
  };

  struct Resumed {
    const Ticket* ticket;
    std::function<void()> task;
  };

  // Counts the jobs that are queued, or have started and not yet finished.
  struct Load {
    size_t jobs = 0;
    size_t bytes = 0;
  };

  struct Lane {
    bool empty() const { return resumed.empty() && queue.empty(); }

    std::deque<Resumed> resumed;
    std::deque<Queued> queue;
    std::array<Load, 2> loads;  // indexed by Ticket::may_wait
    int running = 0;
    Clock::time_point resumed_wait_start;  // when the first of `resumed` began to wait for its turn
  };

  Load& LoadOf(const Ticket& ticket) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return LaneOf(ticket).loads[ticket.may_wait ? 1 : 0];
  }
  void Release(const Ticket& ticket) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Lane& LaneOf(const Ticket& ticket) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return ticket.priority == Priority::kOnline ? online_ : batch_;
  }
  bool HasRoom(const Ticket& ticket) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns the lane whose first job may start now, or null.
  Lane* NextLane() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These three drop the lock while they call jobs.
  void DropStale(Lane& lane, MutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunResumed(Lane& lane, MutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunWhileSlotsAreFree(MutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;
  mutable Mutex mutex_;
  Lane online_ ABSL_GUARDED_BY(mutex_);
  Lane batch_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point last_online_ ABSL_GUARDED_BY(mutex_) = Clock::time_point::min();
};

}  // namespace sparch::server
