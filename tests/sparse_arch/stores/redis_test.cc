#include <future>
#include <latch>

#include "sparse_arch/stores/redis_cluster.h"
#include "tests/sparse_arch/stores/fixture.h"

namespace sparch::test {
namespace {

TEST(Redis, OnlineFetchDoesNotWaitForABatchOne) {
  const std::shared_ptr<RowStore> store = RedisTable(3000);
  std::latch blocked(1);
  std::latch release(1);
  TestFetch batch(6000, kBatch);
  batch.on_done = [&] {
    blocked.count_down();
    release.wait();
  };
  batch.Start(*store);
  blocked.wait();
  TestFetch online(6000);
  EXPECT_TRUE(online.Start(*store).IsCorrect());
  release.count_down();
  EXPECT_TRUE(batch.IsCorrect());
  EXPECT_TRUE(batch.ended_at_low_priority);
  EXPECT_FALSE(online.ended_at_low_priority);
}

TEST(Redis, LowPriorityLoaderDoesNotSlowLaterRequests) {
  std::shared_ptr<RowStore> store;
  std::jthread([&] {
    SetLowPriority(10);
    store = RedisTable(10);
    EXPECT_TRUE(TestFetch(20).Start(*store).IsCorrect());
  }).join();
  TestFetch online(20);
  EXPECT_TRUE(online.Start(*store).IsCorrect());
  EXPECT_FALSE(online.ended_at_low_priority);
}

TEST(Redis, CancelledFetchOfManyKeysStopsEarly) {
  const std::shared_ptr<RowStore> store = RedisTable(3000);
  TestFetch fetch(2'000'000);
  fetch.Start(*store).cancelled = true;
  EXPECT_TRUE(absl::IsCancelled(fetch.Wait()));
}

// The simulated name server answers with the loopback address, once the test lets it.
class SlowNameServer : public testing::Test {
 protected:
  std::shared_ptr<RedisCluster> Client(std::vector<std::string> nodes, int timeout_ms) {
    return RedisCluster::Create(
        {.nodes = std::move(nodes), .timeout = std::chrono::milliseconds(timeout_ms)},
        [answered = answered_](const std::string& /*host*/) {
          answered.wait();
          return ResolveHost("127.0.0.1");
        });
  }

  static absl::Status Ask(
      RedisCluster& client, const Context& context = {},
      const std::function<void()>& after_sending = [] {}) {
    RedisCommands commands;
    for (const char* key : {"a", "b", "c", "d"}) commands.Add({"EXISTS", key});
    return Await([&](const Done& done) {
      EXPECT_TRUE(IsOk(client.Send(commands, context, [](auto&&...) {}, done)));
      after_sending();
    });
  }

  const std::string numeric_ = RedisNodes()[0];
  const std::string named_ = "slow.invalid" + numeric_.substr(numeric_.find(':'));
  std::promise<void> answer_;
  const std::shared_future<void> answered_ = answer_.get_future();
};

TEST_F(SlowNameServer, OtherNodesServeMeanwhile) {
  EXPECT_TRUE(IsOk(Ask(*Client({named_, numeric_}, 500))));
}

TEST_F(SlowNameServer, DeadlinesAndCancellationHoldAndALateAnswerIsUsed) {
  const std::shared_ptr<RedisCluster> client = Client({named_}, 60'000);
  EXPECT_TRUE(Fails(Ask(*client, {Context::Clock::now() + std::chrono::milliseconds(50)}),
                    absl::StatusCode::kUnavailable, {named_, "no reply from the name server"}));
  std::atomic<bool> cancelled = false;
  EXPECT_TRUE(absl::IsCancelled(Ask(*client, {.cancelled = &cancelled}, [&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    cancelled = true;
  })));
  EXPECT_TRUE(IsOk(Ask(*client, {}, [&] { answer_.set_value(); })));
}

}  // namespace
}  // namespace sparch::test
