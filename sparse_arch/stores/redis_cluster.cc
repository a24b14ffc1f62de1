#include "sparse_arch/stores/redis_cluster.h"

#include <algorithm>
#include <array>
#include <map>
#include <system_error>
#include <thread>

#include "base/mutex.h"
#include "base/status.h"
#include "sparse_arch/stores/redis_loop.h"
#include "sparse_arch/stores/start_fetch.h"

namespace sparch {
namespace {

class Client final : public RedisCluster {
 public:
  Client(Options options, Resolver resolve)
      : options_(std::move(options)), resolve_(std::move(resolve)) {}

  // A call's `done` may destroy the client, so each thread keeps its loop alive.
  ~Client() override {
    for (Lane& lane : lanes_) {
      if (lane.loop != nullptr) lane.loop->Stop();
      if (lane.thread.get_id() == std::this_thread::get_id()) lane.thread.detach();
      if (lane.thread.joinable()) lane.thread.join();
    }
  }

  absl::Status Send(RedisCommands commands, const Context& context, ReplyHandler on_reply,
                    Done done) override {
    const absl::StatusOr<std::shared_ptr<RedisLoop>> loop = LoopFor(UsesBatchThreads(context));
    if (!loop.ok()) return loop.status();
    // Give up at four fifths of the deadline, so that the reason still reaches the caller.
    Context::Clock::time_point deadline = context.deadline;
    if (deadline != Context::Clock::time_point::max())
      deadline -= (deadline - Context::Clock::now()) / 5;
    (*loop)->Add(
        {std::move(commands), std::move(on_reply), std::move(done), deadline, context.cancelled});
    return absl::OkStatus();
  }

  std::vector<uint16_t> OneSlotPerNode(std::vector<uint16_t> slots) const override {
    std::vector<int> seen;
    std::erase_if(slots, [&](uint16_t slot) {
      const int node = slots_->owner(slot);
      if (std::ranges::find(seen, node) != seen.end()) return true;
      seen.push_back(node);
      return false;
    });
    return slots;
  }

 private:
  struct Lane {
    std::shared_ptr<RedisLoop> loop;
    std::thread thread;
  };

  absl::StatusOr<std::shared_ptr<RedisLoop>> LoopFor(bool batch) try {
    const MutexLock lock(mutex_);
    Lane& lane = lanes_[batch ? 1 : 0];
    if (lane.loop != nullptr) return lane.loop;
    absl::StatusOr<std::shared_ptr<RedisLoop>> loop = RedisLoop::Create(options_, resolve_, slots_);
    if (!loop.ok()) return loop;
    lane.thread = std::thread([loop = *loop, batch] {
      pthread_setname_np(pthread_self(), batch ? "redis-batch" : "redis-online");
      if (batch) SetLowPriority(10);
      loop->Run();
    });
    return lane.loop = *loop;
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(Cat("cannot start a thread for Redis: ", error.what()));
  }

  const Options options_;
  const Resolver resolve_;
  const std::shared_ptr<RedisSlotMap> slots_ = std::make_shared<RedisSlotMap>(options_.nodes);
  Mutex mutex_;
  std::array<Lane, 2> lanes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<RedisCluster> RedisCluster::Create(const Options& options,
                                                   const Resolver& resolve) {
  return std::make_shared<Client>(options, resolve);
}

std::shared_ptr<RedisCluster> RedisCluster::Get(const Options& options) {
  static Mutex mutex;
  static auto* clients = new std::map<Options, std::weak_ptr<RedisCluster>>;
  const MutexLock lock(mutex);
  std::erase_if(*clients, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<RedisCluster> client = (*clients)[options].lock();
  if (client == nullptr) (*clients)[options] = client = Create(options, ResolveHost);
  return client;
}

}  // namespace sparch
