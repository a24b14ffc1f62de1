#include "server/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <list>
#include <thread>

#include "server/request_memory.h"

namespace sparch::server {
namespace {

using Clock = Scheduler::Clock;
using Ticket = Scheduler::Ticket;
using std::chrono::milliseconds;
using std::chrono::seconds;

// Jobs submit others while they run, so that one thread can fill the slots and the queue.
class Scheduling : public testing::Test {
 protected:
  struct Job final : Scheduler::Job {
    Job(Scheduling& owner, char letter, std::function<void()> work)
        : test(owner), name(letter), body(std::move(work)) {}
    void Run() override {
      if (body) body();
      test.ran_ += name;
      if (name != '~') test.Finish(*this);
    }
    void Drop(const absl::Status& why) override { test.dropped_[name] = why.code(); }

    Scheduling& test;
    char name;
    std::function<void()> body;
  };

  void Start(int slots, size_t jobs = 512, size_t bytes = 100) {
    scheduler_.emplace(
        Scheduler::Options{slots, jobs, bytes, [this] { ++wakes_; }, [this] { return now_; }});
  }

  Ticket Online(size_t bytes = 0, std::string_view model = "m") const {
    return {bytes, now_, {}, model};
  }
  Ticket Batch(size_t bytes = 0) const {
    return {bytes, now_, {.priority = Priority::kBatch}, "m"};
  }
  Ticket Within(Clock::duration time) const { return {0, now_, {now_ + time}, "m"}; }

  // A job named '~' stays unfinished, as on a device.
  Job& Submit(char name, const Ticket& ticket, std::function<void()> body = {}) {
    Job& job = jobs_.emplace_back(*this, name, std::move(body));
    job.ticket = ticket;
    scheduler_->Submit(job);
    return job;
  }

  void Finish(Job& job) { scheduler_->Finished(job, Scheduler::Outcome::kCompleted); }
  void Resume(Job& job, char name) {
    scheduler_->Resume(job, [this, &job, name] {
      ran_ += name;
      Finish(job);
    });
  }

  std::function<void()> Takes(int ms) {
    return [this, ms] { now_ += milliseconds(ms); };
  }

  // Lets the scheduler measure that such jobs take `ms`.
  void Teach(const Ticket& ticket, int ms) {
    for (int i = 0; i < 5; ++i) Submit('t', ticket, Takes(ms));
    ran_.clear();
  }

  // It is ahead of the real clock, by which no deadline then passes.
  Clock::time_point now_ = Clock::now() + std::chrono::hours(1);
  int wakes_ = 0;
  std::optional<Scheduler> scheduler_;
  std::list<Job> jobs_;
  std::string ran_;
  std::map<char, absl::StatusCode> dropped_;
};

using Dropped = std::map<char, absl::StatusCode>;
constexpr auto kFull = absl::StatusCode::kResourceExhausted;

TEST_F(Scheduling, RunsOnTheCallerThenQueuesInOrderThenRefuses) {
  Start(1, 2);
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
  EXPECT_EQ(dropped_, (Dropped{{'x', kFull}, {'y', kFull}}));
}

TEST_F(Scheduling, AHugeJobKeepsNoTinyOneOut) {
  Start(1, 3);
  Submit('a', Online(1000), [&] {
    Submit('x', Online(4));
    Submit('b', Online(3));
  });
  EXPECT_EQ(ran_, "ab");
}

TEST_F(Scheduling, ExpiredAndCancelledJobsNeverRunAndGiveUpTheirPlaces) {
  Start(1, 2);
  std::atomic<bool> cancelled = false;
  Submit('a', Online(), [&] {
    Submit('e', {.context = {.deadline = Clock::now()}, .model = "m"});
    Submit('c', {.context = {.cancelled = &cancelled}, .model = "m"});
    Submit('b', Online());
    cancelled = true;
    Submit('d', Online());
  });
  EXPECT_EQ(ran_, "abd");
  EXPECT_EQ(dropped_['e'], absl::StatusCode::kDeadlineExceeded);
  EXPECT_EQ(dropped_['c'], absl::StatusCode::kCancelled);
}

TEST_F(Scheduling, UnderABacklogAJobThatIsNearlyOutOfTimeIsRefused) {
  Start(1);
  Submit('a', Online(1), [&] {
    Submit('x', Within(seconds(5)));
    Submit('b', Within(seconds(5)));
    now_ += seconds(4);
  });
  EXPECT_EQ(ran_, "ab");
  EXPECT_EQ(dropped_['x'], kFull);
}

TEST_F(Scheduling, AJobThatWouldWaitTooLongIsRefusedAtOnce) {
  Start(1);
  Teach(Online(), 69);
  Submit('a', Within(milliseconds(208)), [&] {
    for (const char name : {'b', 'x'}) Submit(name, Within(milliseconds(208)), Takes(69));
    EXPECT_EQ(dropped_, (Dropped{{'x', kFull}}));
    Submit('c', Within(seconds(1)), Takes(69));
    now_ += milliseconds(69);
  });
  EXPECT_EQ(ran_, "abc");
}

TEST_F(Scheduling, AnIdleServerRefusesOnlyWhatItHasJustSeenToTakeTooLong) {
  Start(1);
  Teach(Online(), 69);
  Submit('x', Within(milliseconds(50)));
  Ticket other_shape = Within(milliseconds(50));
  other_shape.shape = 1;
  Submit('a', other_shape);
  now_ += seconds(1);
  // The model has become faster, and one request is enough to show it.
  for (const char name : {'b', 'c'}) Submit(name, Within(milliseconds(50)), Takes(1));
  EXPECT_EQ(ran_, "abc");
  EXPECT_EQ(dropped_, (Dropped{{'x', kFull}}));
}

TEST_F(Scheduling, OtherRequestsOfTheModelDoNotKeepAStaleCostAlive) {
  Start(1);
  Teach(Online(), 69);
  for (int i = 0; i < 3; ++i) Submit('o', Online(50), Takes(400));
  Submit('a', Within(milliseconds(50)));
  EXPECT_EQ(ran_, "oooa");
}

TEST_F(Scheduling, OneStallDoesNotShutAModelOutBesideABusyOne) {
  Start(1);
  Teach(Online(), 2);
  Submit('s', Online(), Takes(400));
  Submit('H', Online(0, "heavy"), [&] { Submit('a', Within(milliseconds(50))); });
  EXPECT_EQ(ran_, "sHa");
}

TEST_F(Scheduling, AHugeBatchJobLeavesOnlineJobsHalfOfTheQueue) {
  Start(1);
  Submit('1', Batch(1000), [&] {
    for (const char name : {'a', 'b', 'x'}) Submit(name, Online(25));
  });
  EXPECT_EQ(ran_, "1ab");
}

TEST_F(Scheduling, AJobOfUnknownCostRunsOnlyInsideALongOne) {
  Start(1);
  Submit('A', Online(), [&] {
    const Job& self = jobs_.back();
    Submit('n', Online(0, "new"));
    for (int slice = 0; slice < 2; ++slice) {
      now_ += milliseconds(15);
      ran_ += '.';
      scheduler_->Yield(self);
    }
  });
  EXPECT_EQ(ran_, "..nA");
}

TEST_F(Scheduling, ModelsGetEqualTimeAndSaveNoneUp) {
  Start(1);
  Teach(Online(0, "heavy"), 30);
  Teach(Online(0, "heavy"), 30);
  Submit('H', Online(0, "heavy"), [&] {
    for (int i = 0; i < 2; ++i) Submit('H', Online(0, "heavy"), Takes(30));
    for (int i = 0; i < 7; ++i) Submit('l', Online(0, "light"), Takes(11));
    now_ += milliseconds(30);
  });
  EXPECT_EQ(ran_, "HlllHlllHl");
}

TEST_F(Scheduling, AModelTakesItsShareOfAFullQueueFromOneThatHasMore) {
  Start(1, 3);
  Submit('A', Online(0, "heavy"), [&] {
    for (const char name : {'B', 'C', 'D', 'E'}) Submit(name, Online(0, "heavy"));
    for (const char name : {'a', 'b', 'c'}) Submit(name, Online(0, "light"));
  });
  std::ranges::sort(ran_);
  EXPECT_EQ(ran_, "ABab");
  EXPECT_EQ(dropped_, (Dropped{{'C', kFull}, {'D', kFull}, {'E', kFull}, {'c', kFull}}));
}

TEST_F(Scheduling, AModelThatWaitsForItsStoreCrowdsOutNoOther) {
  Start(1, 3);
  for (const char name : {'~', '~', '~', '~', 'x'}) Submit(name, Online(0, "stuck"));
  Submit('a', Online(), [&] { Submit('b', Online()); });
  EXPECT_EQ(ran_, "~~~~ab");
}

TEST_F(Scheduling, ShortJobsRunInsideALongOneForAtMostHalfOfTheTime) {
  Start(1);
  Teach(Online(0, "heavy"), 100);
  Teach(Online(0, "light"), 4);
  Submit('A', Online(0, "heavy"), [&] {
    const Job& self = jobs_.back();
    Submit('B', Online(0, "heavy"));
    for (const char name : {'a', 'b', 'c', 'd'}) Submit(name, Online(0, "light"), Takes(4));
    for (int slice = 0; slice < 4; ++slice) {
      now_ += milliseconds(5);
      ran_ += '.';
      scheduler_->Yield(self);
    }
  });
  EXPECT_EQ(ran_, ".ab.c.d.AB");
}

TEST_F(Scheduling, OnlineJobsOfAnySizeRunInsideABatchJobButNotTheOtherWayRound) {
  Start(1);
  Teach(Online(), 100);
  const auto yields_to = [&](char name, const Ticket& ticket) {
    return [this, name, ticket] {
      const Job& self = jobs_.back();
      Submit(name, ticket);
      scheduler_->Yield(self);
    };
  };
  Submit('1', Batch(), yields_to('a', Online()));
  Submit('b', Online(), yields_to('2', Batch(1)));
  EXPECT_EQ(ran_, "a1b2");
}

TEST_F(Scheduling, OnlineJobsGoFirstAndBatchOnesGetHalfOfTheQueue) {
  Start(1, 4);
  Submit('1', Batch(), [&] {
    Submit('x', Batch(51));
    for (const char name : {'2', '3', 'y'}) Submit(name, Batch());
    for (const char name : {'a', 'b'}) Submit(name, Online());
  });
  EXPECT_EQ(ran_, "1ab23");
  EXPECT_EQ(dropped_, (Dropped{{'x', kFull}, {'y', kFull}}));
}

TEST_F(Scheduling, BatchJobsLeaveASlotOnlyWhileThereIsOnlineTraffic) {
  Start(2);
  Submit('1', Batch(), [&] { Submit('2', Batch()); });
  const Ticket recent = Online();
  Submit('a', recent);
  Submit('3', Batch(), [&] {
    Submit('4', Batch());
    Submit('b', recent);
  });
  now_ += seconds(1);
  Submit('5', Batch(), [&] { Submit('6', Batch()); });
  EXPECT_EQ(ran_, "21ab3465");
}

TEST_F(Scheduling, JobsThatWaitOnADeviceCountAgainstTheQueue) {
  Start(1, 1);
  for (const char name : {'~', '~', 'x'}) Submit(name, Online());
  Finish(jobs_.front());
  Submit('a', Online());
  EXPECT_EQ(ran_, "~~a");
}

TEST_F(Scheduling, AResumedJobWakesAThreadInsteadOfRunningOnTheCaller) {
  Start(1);
  Resume(Submit('~', Online()), 'r');
  EXPECT_EQ(ran_, "~");
  EXPECT_EQ(wakes_, 1);
  EXPECT_EQ(scheduler_->depth().online, 1U);
  scheduler_->RunWaiting();
  EXPECT_EQ(ran_, "~r");
}

TEST_F(Scheduling, ResumedJobsKeepTheirPriorityAndGoBeforeNewOnes) {
  Start(1);
  Job& online = Submit('~', Online());
  Job& batch = Submit('~', Batch());
  Submit('a', Online(), [&] {
    Submit('2', Batch());
    Resume(batch, '1');
    Submit('c', Online());
    Resume(online, 'b');
  });
  EXPECT_EQ(ran_, "~~abc12");
  EXPECT_EQ(wakes_, 0);
}

TEST_F(Scheduling, OneResumedBatchJobASecondGoesBeforeOnlineJobs) {
  Start(1);
  const std::array batch = {&Submit('~', Batch()), &Submit('~', Batch()), &Submit('~', Batch())};
  Submit('a', Online(), [&] {
    for (const char name : {'1', '2', '3'}) Resume(*batch.at(name - '1'), name);
    for (const char name : {'b', 'c', 'd', 'e', 'f'}) Submit(name, Online(), Takes(600));
  });
  EXPECT_EQ(ran_, "~~~abc1de2f3");
}

TEST_F(Scheduling, ACancelledResumedJobDoesNotWaitForASlot) {
  Start(1);
  std::atomic<bool> cancelled = false;
  Job& batch = Submit('~', {.context = {.cancelled = &cancelled, .priority = Priority::kBatch}});
  cancelled = true;
  Submit('a', Online(), [&] {
    Resume(batch, '1');
    Submit('b', Online());
  });
  EXPECT_EQ(ran_, "~1ab");
}

TEST(Scheduler, AnswersEveryJobAndNeverRunsOnMoreThreadsThanItsSlots) {
  struct Job final : Scheduler::Job {
    void Run() override {
      EXPECT_LE(++*running, 2);
      std::this_thread::yield();
      --*running;
      scheduler->Yield(*this);
      ++answers;
      scheduler->Finished(*this, Scheduler::Outcome::kCompleted);
    }
    void Drop(const absl::Status& /*why*/) override { ++answers; }

    Scheduler* scheduler = nullptr;
    std::atomic<int>* running = nullptr;
    int answers = 0;
  };
  Scheduler scheduler({.slots = 2, .max_queued_jobs = 8});
  std::atomic<int> running = 0;
  std::array<std::vector<Job>, 5> jobs;
  std::vector<std::jthread> threads;
  for (std::vector<Job>& own : jobs) {
    own.resize(500);
    threads.emplace_back([&, batch = threads.size() % 2 == 1] {
      for (size_t i = 0; i < own.size(); ++i) {
        own[i].scheduler = &scheduler;
        own[i].running = &running;
        own[i].ticket = {1,
                         Clock::now(),
                         {.priority = batch ? Priority::kBatch : Priority::kOnline},
                         i % 3 == 0 ? "a" : "b"};
        scheduler.Submit(own[i]);
      }
    });
  }
  threads.clear();
  for (const std::vector<Job>& own : jobs)
    EXPECT_EQ(std::ranges::count(own, 1, &Job::answers), 500);
}

TEST(RequestMemory, ABatchRequestGetsHalfOfTheRepliesMemoryUnlessItIsAlone) {
  Scheduler scheduler({});
  const RequestMemory memory({.max_replies = 64 << 10}, scheduler);
  ReplyAllocator alone(memory, Priority::kBatch);
  const Lease first = alone.Allocate(40 << 10).value();
  EXPECT_TRUE(alone.Allocate(8 << 10).ok());
  EXPECT_TRUE(
      absl::IsResourceExhausted(ReplyAllocator(memory, Priority::kBatch).Allocate(1).status()));
  EXPECT_TRUE(ReplyAllocator(memory, Priority::kOnline).Allocate(1).ok());
}

TEST(RequestMemory, IdleBuffersMakeRoomForOtherUses) {
  Scheduler scheduler({});
  const RequestMemory memory({.total = 112 << 20}, scheduler);
  ASSERT_GE(memory.limit()->limit(), 32U << 20);
  {
    const Lease held = memory.replies().Allocate(24 << 20).value();
    EXPECT_TRUE(absl::IsResourceExhausted(memory.scratch().Allocate(24 << 20).status()));
  }
  EXPECT_TRUE(memory.scratch().Allocate(24 << 20).ok());
  EXPECT_EQ(memory.limit()->used(MemoryUse::kReplies), 0U);
}

}  // namespace
}  // namespace sparch::server
