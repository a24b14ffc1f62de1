#pragma once

#include <atomic>
#include <functional>
#include <system_error>
#include <thread>

#include "base/text.h"
#include "sparse_arch/memory/out_of_memory.h"

namespace sparch::server {

// Runs one piece of work on a thread of its own, which has the priority of the thread that starts
// it. A lack of memory or of threads fails only that work. The destructor waits for it.
class Job {
 public:
  // `on_done` is called, on either thread, once done() is true.
  Job(std::function<absl::Status()> work, const std::function<void()>& on_done) {
    const auto finish = [this, on_done](absl::Status status) {
      status_ = std::move(status);
      done_ = true;
      on_done();
    };
    absl::Status started = CatchShortage([&] {
      thread_ = std::jthread([finish, work = std::move(work)] { finish(CatchShortage(work)); });
      return absl::OkStatus();
    });
    if (!started.ok()) finish(std::move(started));
  }

  bool done() const { return done_; }
  const absl::Status& status() const { return status_; }

 private:
  static absl::Status CatchShortage(const std::function<absl::Status()>& work) {
    try {
      return CatchOutOfMemory(work);
    } catch (const std::system_error& error) {
      return absl::ResourceExhaustedError(Cat("the system refused: ", error.what()));
    }
  }

  absl::Status status_;
  std::atomic<bool> done_ = false;
  std::jthread thread_;
};

}  // namespace sparch::server
