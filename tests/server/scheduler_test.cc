#include "server/scheduler.h"

#include <gtest/gtest.h>

#include <functional>
#include <thread>

#include "tests/support/status.h"

namespace sparch::server {
namespace {

struct Job final : Scheduler::Job {
  explicit Job(std::function<void()> work) : body(std::move(work)) {}
  void Run() override { body(); }
  std::function<void()> body;
};

TEST(Scheduler, RunsOnTheCallerThenQueuesInOrderThenRefuses) {
  Scheduler scheduler({.slots = 1, .max_queued_jobs = 2, .max_queued_bytes = 100});
  std::string order;
  Job b([&] { order += 'b'; });
  Job c([&] { order += 'c'; });
  Job refused([&] { order += '!'; });
  Job a([&, caller = std::this_thread::get_id()] {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    EXPECT_TRUE(test::IsOk(scheduler.Submit(b, 60)));
    EXPECT_TRUE(absl::IsResourceExhausted(scheduler.Submit(refused, 41)));
    EXPECT_TRUE(test::IsOk(scheduler.Submit(c, 40)));
    EXPECT_TRUE(absl::IsResourceExhausted(scheduler.Submit(refused, 0)));
    order += 'a';
  });
  for (int round = 0; round < 2; ++round) EXPECT_TRUE(test::IsOk(scheduler.Submit(a, 1000)));
  EXPECT_EQ(order, "abcabc");
}

TEST(Scheduler, RunsEveryJobAndNeverMoreThanItsSlots) {
  Scheduler scheduler({.slots = 2});
  std::atomic<int> running = 0;
  std::atomic<int> finished = 0;
  Job job([&] {
    EXPECT_LE(++running, 2);
    std::this_thread::yield();
    --running;
    ++finished;
  });
  std::vector<std::jthread> threads(5);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 500; ++i) EXPECT_TRUE(test::IsOk(scheduler.Submit(job, 1)));
    });
  }
  threads.clear();
  EXPECT_EQ(finished, 2500);
}

}  // namespace
}  // namespace sparch::server
