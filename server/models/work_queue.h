#pragma once

#include <deque>
#include <functional>
#include <thread>
#include <utility>
#include <vector>

#include "base/mutex.h"

namespace sparch::server {

// Runs tasks on threads, first in, first out. Callers must bound the queue. Thread-safe.
class WorkQueue {
 public:
  explicit WorkQueue(int threads) {
    for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
  }

  // Finishes the tasks that are still queued.
  ~WorkQueue() {
    const MutexLock lock(mutex_);
    stopping_ = true;
    changed_.notify_all();
  }

  void Add(std::function<void()> task) {
    const MutexLock lock(mutex_);
    tasks_.push_back(std::move(task));
    changed_.notify_one();
  }

 private:
  void Work() {
    MutexLock lock(mutex_);
    while (!stopping_ || !tasks_.empty()) {
      if (tasks_.empty()) {
        lock.Wait(changed_);
        continue;
      }
      std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.Without([&] { std::exchange(task, nullptr)(); });
    }
  }

  Mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace sparch::server
