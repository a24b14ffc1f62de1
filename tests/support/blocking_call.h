#pragma once

#include <unistd.h>

#include <atomic>
#include <fstream>
#include <functional>
#include <string>
#include <thread>

namespace sparch::test {

// Makes a call on another thread. The constructor returns once that thread is asleep or the call
// has finished, so a test can check that a call blocks without waiting on a clock.
class BlockingCall {
 public:
  explicit BlockingCall(const std::function<void()>& call)
      : thread_([this, call] {
          id_ = gettid();
          call();
          finished_ = true;
        }) {
    while (!finished_ && (id_ == 0 || IsRunning())) std::this_thread::yield();
  }

  bool finished() const { return finished_; }
  void Join() { thread_.join(); }

 private:
  bool IsRunning() const {
    std::string stat;
    std::getline(std::ifstream("/proc/self/task/" + std::to_string(id_) + "/stat"), stat);
    return !stat.empty() && stat.find(") S ") == std::string::npos;
  }

  std::atomic<pid_t> id_ = 0;
  std::atomic<bool> finished_ = false;
  std::jthread thread_;
};

}  // namespace sparch::test
