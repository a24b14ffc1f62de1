#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "server/cost_model.h"
#include "sparch/context.h"

namespace sparch::server {

using Priority = Context::Priority;

// Lets a fixed number of jobs run at once, and keeps a bounded queue of the rest. Thread-safe.
//
// It has no threads. A job runs on the thread that submits it if a slot is free, so an idle server
// has no hand-off; otherwise on the thread that frees a slot. With more submitting threads than
// slots, one is always left to read the network and refuse what does not fit.
//
// Each model has a lane for each priority. Online lanes go first. Among those of one priority, the
// lane that has had the least time goes next, and each may claim an equal share of the queue. A job
// is refused if the measured costs say that it would miss its deadline.
//
// A long job calls Yield between its slices, and more urgent jobs then run inside it. A job that
// has to wait for a store, a GPU or an update gives up its slot, and asks for one again through
// Resume.
class Scheduler {
  struct Lane;

 public:
  using Clock = Context::Clock;

  struct Ticket {
    size_t bytes = 0;
    Clock::time_point arrival;
    Context context;
    std::string_view model;  // it is read only by Submit
    uint64_t shape = 0;      // see CostModel
  };

  // How a job that ran has ended. That decides what its time says about the cost of others.
  enum class Outcome : uint8_t { kCompleted, kStoppedEarly, kFailed };

  class Job {
   public:
    // The job holds a slot until Run returns. It counts against the queue's limits until it calls
    // Finished, which is later if it has to wait.
    virtual void Run() = 0;
    // Called instead of Run if the job is refused, or is no longer wanted.
    virtual void Drop(const absl::Status& why) = 0;

    // Set this before Submit.
    Ticket ticket;

   protected:
    virtual ~Job() = default;

   private:
    friend class Scheduler;
    Lane* lane_ = nullptr;
    CostModel::Cost cost_;
    Clock::duration used_{};  // its time in slots so far
    bool waited_ = false;     // it found no free slot when it came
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

  // Counts the jobs that wait for a slot, and the bytes of those that have not started.
  struct Depth {
    size_t online = 0;
    size_t batch = 0;
    size_t bytes = 0;
  };

  explicit Scheduler(Options options) : options_(std::move(options)) {}

  // Calls one of the job's methods once, now or later.
  void Submit(Job& job);
  void Finished(Job& job, Outcome outcome);

  // Queues the rest of a job that has waited, ahead of its lane's new jobs. It never runs on the
  // calling thread, and is never refused.
  void Resume(Job& job, std::function<void()> task);
  // Runs waiting jobs on the calling thread for as long as a slot is free for one.
  void RunWaiting();
  // If the calling thread holds the slot of `job`, it runs the waiting jobs that should not have to
  // wait for that one: online jobs if it is a batch job, and those that are much shorter.
  void Yield(const Job& job) noexcept;

  // Lowers Options::max_queued_bytes for the jobs that come from now on.
  void LimitQueuedBytes(size_t bytes) { byte_limit_ = bytes; }
  Depth depth() const;
  Clock::time_point last_arrival() const;

 private:
  // Counts the jobs that are queued, or have started and not yet finished.
  struct Load {
    size_t jobs = 0;
    size_t bytes = 0;
  };

  struct Model;

  struct Lane {
    struct Resumed {
      Job* job;
      std::function<void()> task;
    };

    // Returns the job that would run next, or null.
    Job* first() const {
      if (!resumed.empty()) return resumed.front().job;
      return queue.empty() ? nullptr : queue.front();
    }

    Model* model = nullptr;
    Priority priority = Priority::kOnline;
    std::deque<Resumed> resumed;
    std::deque<Job*> queue;
    Load load;
    Clock::duration backlog{};  // the usual cost of the jobs that wait or hold a slot
    Clock::duration service{};  // the time that it has had, on its Level's scale
  };

  struct Model {
    std::array<Lane, 2> lanes;
    CostModel costs;
  };

  // Holds the lanes of one priority.
  struct Level {
    std::vector<Lane*> active;  // those with a load
    Load load;
    int slots = 0;  // those that it holds
    // A lane that becomes active starts with at least this service, so it saves nothing up.
    Clock::duration floor{};
    Clock::time_point last_arrival = Clock::time_point::min();
  };

  // One stretch of a job on a thread.
  struct Turn {
    Clock::duration Own(Clock::time_point now) const { return now - start - yielded; }

    Job* job;  // null once the job has finished
    Lane* lane;
    Clock::duration expected;
    Clock::time_point start;
    int depth;                  // the number of turns that it runs inside
    Clock::duration yielded{};  // the time of the jobs that ran inside it
  };

  Level& LevelOf(Priority priority) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return priority == Priority::kOnline ? online_ : batch_;
  }

  // These are in scheduler_admission.cc, and decide which jobs get into the queue.
  absl::Status CheckDeadline(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Clock::duration ExpectedWait(const Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Adds the jobs that must give up their places to `displaced`, and takes them out of the queue.
  absl::Status MakeRoom(const Job& job, std::vector<Job*>& displaced)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Load Capacity(Priority priority) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status QueueIsFull() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckWorthRunning(const Job& job) const;

  Lane& LaneOf(const Ticket& ticket) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Enqueue(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Undoes Enqueue, for a job that has just been taken out of its lane's queue.
  void Withdraw(const Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Release(const Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool HasFreeSlot(Priority priority) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These two return the lane whose first job may start now, or null.
  Lane* NextLane() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Lane* NextLaneInside(const Turn& turn) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These drop the lock while they call jobs.
  void DropStale(MutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool DropFirstIfStale(Lane& lane, MutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunFirst(Lane& lane, MutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunWhileSlotsAreFree(MutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // The innermost turn of the calling thread, or null.
  static thread_local Turn* current_turn_;

  const Options options_;
  std::atomic<size_t> byte_limit_ = SIZE_MAX;
  std::atomic<size_t> waiting_ = 0;  // it lets Yield skip the lock
  mutable Mutex mutex_;
  std::map<std::string, Model, std::less<>> models_ ABSL_GUARDED_BY(mutex_);
  Level online_ ABSL_GUARDED_BY(mutex_);
  Level batch_ ABSL_GUARDED_BY(mutex_);
  std::vector<Turn*> turns_ ABSL_GUARDED_BY(mutex_);
  // A resumed batch job has waited for a slot since this time, if one is waiting.
  Clock::time_point batch_waits_since_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparch::server
