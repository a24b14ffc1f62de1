#include "server/scheduler.h"

#include <gtest/gtest.h>

#include <functional>
#include <list>
#include <thread>

namespace sparch::server {
namespace {

using Clock = Scheduler::Clock;
using Ticket = Scheduler::Ticket;
using std::chrono::hours;

// Jobs submit others while they run, so that one thread can fill the slots and the queue.
class Scheduling : public testing::Test {
 protected:
  struct Job final : Scheduler::Job {
    Job(Scheduling& owner, char letter, const Ticket& given, std::function<void()> work)
        : test(owner), name(letter), ticket(given), body(std::move(work)) {}
    void Run() override {
      if (body) body();
      test.ran_ += name;
      if (name != '~') test.scheduler_->Finished(ticket);
    }
    void Drop(const absl::Status& why) override { test.dropped_[name] = why.code(); }

    Scheduling& test;
    char name;
    Ticket ticket;
    std::function<void()> body;
  };

  static Ticket Online(size_t bytes = 0) { return {Priority::kOnline, bytes, Clock::now()}; }
  static Ticket Batch(size_t bytes = 0) { return {Priority::kBatch, bytes, Clock::now()}; }

  // A job named '~' stays unfinished, as on a device.
  void Submit(char name, const Ticket& ticket, std::function<void()> body = {}) {
    scheduler_->Submit(jobs_.emplace_back(*this, name, ticket, std::move(body)), ticket);
  }

  Clock::time_point now_ = Clock::now();
  const std::function<Clock::time_point()> fake_clock_ = [this] { return now_; };
  std::optional<Scheduler> scheduler_;
  std::list<Job> jobs_;
  std::string ran_;
  std::map<char, absl::StatusCode> dropped_;
};

constexpr auto kFull = absl::StatusCode::kResourceExhausted;

TEST_F(Scheduling, RunsOnTheCallerThenQueuesInOrderThenRefuses) {
  scheduler_.emplace(Scheduler::Options{1, 2, 100});
  for (int round = 0; round < 2; ++round) {
    Submit('a', Online(), [&] {
      Submit('b', Online(60));
      Submit('x', Online(41));
      Submit('c', Online(40));
      Submit('y', Online());
      EXPECT_EQ(scheduler_->depth().online, 2U);
      EXPECT_EQ(scheduler_->depth().bytes, 100U);
    });
  }
  Submit('d', Online(1000));
  EXPECT_EQ(ran_, "abcabcd");
  EXPECT_EQ(dropped_, (std::map<char, absl::StatusCode>{{'x', kFull}, {'y', kFull}}));
}

TEST_F(Scheduling, ExpiredAndCancelledJobsNeverRunAndGiveUpTheirPlaces) {
  scheduler_.emplace(Scheduler::Options{1, 2, 100});
  std::atomic<bool> cancelled = false;
  Submit('a', Online(), [&] {
    Submit('e', {.context = {.deadline = Clock::now()}});
    Submit('c', {.context = {.cancelled = &cancelled}});
    Submit('b', Online());
    cancelled = true;
    Submit('d', Online());
  });
  EXPECT_EQ(ran_, "abd");
  EXPECT_EQ(dropped_['e'], absl::StatusCode::kDeadlineExceeded);
  EXPECT_EQ(dropped_['c'], absl::StatusCode::kCancelled);
}

TEST_F(Scheduling, UnderABacklogAJobThatIsNearlyOutOfTimeIsRefused) {
  scheduler_.emplace(Scheduler::Options{});
  const Ticket late{.arrival = Clock::now() - hours(4), .context = {Clock::now() + hours(1)}};
  Submit('a', Online(), [&] {
    Submit('x', late);
    Submit('b', late);
  });
  EXPECT_EQ(ran_, "ab");
  EXPECT_EQ(dropped_['x'], kFull);
}

TEST_F(Scheduling, OnlineJobsGoFirstAndBatchOnesGetHalfOfTheQueue) {
  scheduler_.emplace(Scheduler::Options{1, 4, 100});
  Submit('1', Batch(), [&] {
    Submit('x', Batch(51));
    for (const char name : {'2', '3', 'y'}) Submit(name, Batch());
    for (const char name : {'a', 'b'}) Submit(name, Online());
  });
  EXPECT_EQ(ran_, "1ab23");
  EXPECT_EQ(dropped_, (std::map<char, absl::StatusCode>{{'x', kFull}, {'y', kFull}}));
}

TEST_F(Scheduling, BatchJobsLeaveASlotOnlyWhileThereIsOnlineTraffic) {
  scheduler_.emplace(Scheduler::Options{.slots = 2, .now = fake_clock_});
  Submit('1', Batch(), [&] { Submit('2', Batch()); });
  const Ticket recent{.arrival = now_};
  Submit('a', recent);
  Submit('3', Batch(), [&] {
    Submit('4', Batch());
    Submit('b', recent);
  });
  now_ += std::chrono::seconds(1);
  Submit('5', Batch(), [&] { Submit('6', Batch()); });
  EXPECT_EQ(ran_, "21ab3465");
}

TEST_F(Scheduling, JobsThatWaitOnADeviceCountAgainstTheQueue) {
  scheduler_.emplace(Scheduler::Options{1, 1, 100});
  for (const char name : {'~', '~', 'x'}) Submit(name, Online());
  scheduler_->Finished(Online());
  Submit('a', Online());
  EXPECT_EQ(ran_, "~~a");
}

TEST_F(Scheduling, AResumedJobWakesAThreadInsteadOfRunningOnTheCaller) {
  int wakes = 0;
  scheduler_.emplace(Scheduler::Options{.wake_thread = [&] { ++wakes; }});
  const Ticket ticket = Online();
  Submit('~', ticket);
  scheduler_->Resume(ticket, [&] { ran_ += 'r'; });
  EXPECT_EQ(ran_, "~");
  EXPECT_EQ(wakes, 1);
  EXPECT_EQ(scheduler_->depth().online, 1U);
  scheduler_->RunWaiting();
  EXPECT_EQ(ran_, "~r");
}

TEST_F(Scheduling, ResumedJobsKeepTheirPriorityAndGoBeforeNewOnes) {
  scheduler_.emplace(Scheduler::Options{.wake_thread = [] { ADD_FAILURE() << "no slot is free"; },
                                        .now = fake_clock_});
  const Ticket online = Online();
  const Ticket batch = Batch();
  Submit('a', Online(), [&] {
    Submit('2', Batch());
    scheduler_->Resume(batch, [&] { ran_ += '1'; });
    Submit('c', Online());
    scheduler_->Resume(online, [&] { ran_ += 'b'; });
  });
  EXPECT_EQ(ran_, "abc12");
}

TEST_F(Scheduling, OneResumedBatchJobASecondGoesBeforeOnlineJobs) {
  scheduler_.emplace(Scheduler::Options{.now = fake_clock_});
  const Ticket batch = Batch();
  const auto take_600_ms = [&] { now_ += std::chrono::milliseconds(600); };
  Submit('a', Online(), [&] {
    for (const char name : {'1', '2', '3'}) scheduler_->Resume(batch, [&, name] { ran_ += name; });
    for (const char name : {'b', 'c', 'd', 'e', 'f'}) Submit(name, Online(), take_600_ms);
  });
  EXPECT_EQ(ran_, "abc1de2f3");
}

TEST_F(Scheduling, ACancelledResumedJobDoesNotWaitForASlot) {
  scheduler_.emplace(Scheduler::Options{});
  const std::atomic<bool> cancelled = true;
  const Ticket batch{.priority = Priority::kBatch, .context = {.cancelled = &cancelled}};
  Submit('a', Online(), [&] {
    scheduler_->Resume(batch, [&] { ran_ += '1'; });
    Submit('b', Online());
  });
  EXPECT_EQ(ran_, "1ab");
}

TEST(Scheduler, AnswersEveryJobAndNeverRunsMoreThanItsSlots) {
  struct Job final : Scheduler::Job {
    void Run() override {
      EXPECT_LE(++*running, 2);
      std::this_thread::yield();
      --*running;
      ++ran;
      scheduler->Finished(ticket);
    }
    void Drop(const absl::Status& /*why*/) override { ++dropped; }

    Scheduler* scheduler = nullptr;
    std::atomic<int>* running = nullptr;
    Ticket ticket;
    std::atomic<int> ran = 0;
    std::atomic<int> dropped = 0;
  };
  Scheduler scheduler({.slots = 2, .max_queued_jobs = 8});
  std::atomic<int> running = 0;
  std::vector<Job> jobs(5);
  std::vector<std::jthread> threads;
  for (Job& job : jobs) {
    job.scheduler = &scheduler;
    job.running = &running;
    job.ticket = {threads.size() % 2 == 0 ? Priority::kOnline : Priority::kBatch, 1, Clock::now()};
    threads.emplace_back([&] {
      for (int i = 0; i < 500; ++i) scheduler.Submit(job, job.ticket);
    });
  }
  threads.clear();
  for (const Job& job : jobs) EXPECT_EQ(job.ran + job.dropped, 500);
}

}  // namespace
}  // namespace sparch::server
