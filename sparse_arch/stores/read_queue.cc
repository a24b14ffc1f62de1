#include "sparse_arch/stores/read_queue.h"

#include <algorithm>
#include <system_error>
#include <thread>

#include "base/text.h"
#include "base/thread_priority.h"
#include "sparse_arch/memory/out_of_memory.h"

namespace sparch {

absl::Status ReadQueue::Add(Job job, Done& done) {
  const size_t wanted = std::min(job.steps, job.max_threads);
  {
    const MutexLock lock(mutex_);
    if (auto status = StartThreads(); threads_ == 0) return status;
    Entry& entry = ready_.emplace_back(Entry{std::move(job)});
    entry.done = std::exchange(done, nullptr);
  }
  for (size_t i = 0; i < wanted; ++i) has_work_.notify_one();
  return absl::OkStatus();
}

bool ReadQueue::idle() const {
  const MutexLock lock(mutex_);
  return ready_.empty() && busy_.empty();
}

absl::Status ReadQueue::StartThreads() try {
  for (; threads_ < max_threads_; ++threads_) std::thread(&ReadQueue::RunThread, this).detach();
  return absl::OkStatus();
} catch (const std::system_error& error) {
  return absl::ResourceExhaustedError(
      Cat("cannot start a thread to read from SSD: ", error.what()));
}

void ReadQueue::RunThread() {
  pthread_setname_np(pthread_self(), niceness_ > 0 ? "ssd-batch" : "ssd-online");
  if (niceness_ > 0) SetLowPriority(niceness_);
  MutexLock lock(mutex_);
  while (true) {
    while (ready_.empty()) lock.Wait(has_work_);
    RunStep(lock);
  }
}

void ReadQueue::RunStep(MutexLock& lock) {
  const auto entry = ready_.begin();
  const size_t step = entry->next++;
  ++entry->threads;
  std::list<Entry>& during = entry->is_ready() ? ready_ : busy_;
  during.splice(during.end(), ready_, entry);

  absl::Status status;
  lock.Without([&] { status = CatchOutOfMemory([&] { return entry->job.run(step); }); });

  std::list<Entry>& before = entry->is_ready() ? ready_ : busy_;
  entry->status.Update(std::move(status));
  --entry->threads;
  if (entry->has_step() || entry->threads > 0) {
    std::list<Entry>& after = entry->is_ready() ? ready_ : busy_;
    if (&after != &before) after.splice(after.end(), before, entry);
    return;
  }
  std::list<Entry> ended;
  ended.splice(ended.end(), before, entry);
  lock.Without([&] {
    entry->done(std::move(entry->status));
    ended.clear();
  });
}

}  // namespace sparch
