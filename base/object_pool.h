#pragma once

#include <bit>
#include <memory>
#include <utility>
#include <vector>

#include "base/mutex.h"

namespace sparch {

// Keeps objects, and the memory that they have grown, for reuse. The one returned last is taken
// first, because it is the likeliest to be in cache. Thread-safe.
template <typename T>
class ObjectPool {
 public:
  ObjectPool() = default;
  ObjectPool(const ObjectPool&) = delete;
  ObjectPool& operator=(const ObjectPool&) = delete;

  ~ObjectPool() { WaitForAll(); }

  // Waits until every object has been returned.
  void WaitForAll() {
    MutexLock lock(mutex_);
    while (idle_.size() != all_.size()) lock.Wait(returned_);
  }

  // Returns an idle object, or a new one made from `args` if none is idle.
  template <typename... Args>
  T* Take(Args&&... args) {
    MutexLock lock(mutex_);
    if (idle_.empty()) {
      std::unique_ptr<T> object(new T(std::forward<Args>(args)...));
      // This keeps Return from allocating, and so from failing.
      idle_.reserve(std::bit_ceil(all_.size() + 1));
      return all_.emplace_back(std::move(object)).get();
    }
    T* object = idle_.back();
    idle_.pop_back();
    return object;
  }

  void Return(T* object) {
    const MutexLock lock(mutex_);
    idle_.push_back(object);
    returned_.notify_one();
  }

 private:
  Mutex mutex_;
  std::condition_variable returned_;
  std::vector<std::unique_ptr<T>> all_ ABSL_GUARDED_BY(mutex_);
  std::vector<T*> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparch
