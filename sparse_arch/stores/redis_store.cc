#include "sparse_arch/stores/redis_store.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numeric>

#include "base/status.h"
#include "sparse_arch/stores/redis_cluster.h"

namespace sparch {
namespace {

constexpr size_t kKeysAtOnce = 2048;
constexpr size_t kBytesAtOnce = size_t{1} << 20;

// Rows are spread over buckets, and a bucket's keys are on one node. Each has a seal, which is
// written last. That tells an id that the table lacks from one that a node has lost.
class Keys {
 public:
  explicit Keys(const v1::StoreConfig& config)
      : prefix_(Cat("sparch:", config.format_version(), ":", config.version(), ":{")),
        buckets_(std::clamp<uint64_t>(std::bit_ceil<uint64_t>(config.rows() / 64), 16, 16384)) {}

  std::vector<uint64_t> AllBuckets() const {
    std::vector<uint64_t> buckets(buckets_);
    std::iota(buckets.begin(), buckets.end(), 0);
    return buckets;
  }

  uint64_t Bucket(int64_t key) const {
    return (static_cast<uint64_t>(key) * 0x9E3779B97F4A7C15 >> 50) % buckets_;
  }
  std::string Seal(uint64_t bucket) const { return Cat(prefix_, bucket, "}"); }
  std::string Row(StoreKey key) const {
    return Cat(prefix_, Bucket(key.value), key.is_row ? "}r" : "}i", key.value);
  }

 private:
  const std::string prefix_;
  const uint64_t buckets_;
};

absl::StatusOr<std::shared_ptr<RedisCluster>> Connect(const v1::StoreConfig& config) {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::string(value != nullptr ? value : "");
  };
  RedisCluster::Options options{{config.redis().begin(), config.redis().end()},
                                variable("SPARCH_REDIS_USER"),
                                variable("SPARCH_REDIS_PASSWORD")};
  if (config.redis_timeout_ms() > 0)
    options.timeout = std::chrono::milliseconds(config.redis_timeout_ms());
  return RedisCluster::Get(options);
}

absl::Status Lost() {
  return absl::UnavailableError(
      "Redis lacks some of the table's rows; run its `sparch import` again with --refill");
}

class RedisStore final : public RowStore {
 public:
  RedisStore(std::shared_ptr<RedisCluster> cluster, const v1::StoreConfig& config)
      : cluster_(std::move(cluster)), keys_(config) {}

  // A piece at a time, so that a large fetch takes little memory and lets others in between.
  void Fetch(const RowFetch& fetch, const Context& context, Done done) override {
    const size_t count = std::clamp<size_t>(kBytesAtOnce / fetch.part.size(), 1, kKeysAtOnce);
    if (fetch.keys.size() <= count) return FetchPiece(fetch, context, std::move(done));
    const RowFetch rest = fetch.Part(count, fetch.keys.size());
    FetchPiece(fetch.Part(0, count), context,
               [this, rest, &context, done = std::move(done)](absl::Status status) {
                 status.Update(context.Check());
                 status.ok() ? Fetch(rest, context, done) : done(std::move(status));
               });
  }

  void FetchPiece(const RowFetch& fetch, const Context& context, Done done) {
    const auto [header, body] = fetch.part.ranges;
    const size_t first_range = header.size > 0 ? 0 : 1;
    const size_t ranges = 2 - first_range;
    const std::array firsts = {Cat(header.offset), Cat(body.offset)};
    const std::array lasts = {Cat(header.offset + header.size - 1),
                              Cat(body.offset + body.size - 1)};
    RedisCommands commands;
    for (size_t i = 0; i < fetch.keys.size(); ++i) {
      const std::string key = keys_.Row({fetch.found == nullptr, fetch.keys[i]});
      for (size_t r = first_range; r < 2; ++r) commands.Add({"GETRANGE", key, firsts[r], lasts[r]});
      if (fetch.found != nullptr) fetch.found[fetch.Slot(i)] = true;
    }
    struct Gaps {
      bool lost = false;
      std::vector<uint64_t> buckets;
    };
    const auto gaps = std::make_shared<Gaps>();
    const auto take = [=, this](size_t index, const RedisReply& reply) {
      const size_t i = index / ranges;
      const size_t r = first_range + index % ranges;
      if (reply.text.size() == fetch.part.ranges[r].size) {
        std::memcpy(fetch.Out(i) + r * fetch.part.ranges[0].size, reply.text.data(),
                    reply.text.size());
      } else if (reply.text.empty() && fetch.found != nullptr) {
        fetch.found[fetch.Slot(i)] = false;
        gaps->buckets.push_back(keys_.Bucket(fetch.keys[i]));
      } else {
        gaps->lost = true;
      }
    };
    cluster_->Send(std::move(commands), context, take,
                   [this, gaps, &context, done = std::move(done)](absl::Status status) {
                     if (status.ok() && gaps->lost) status = Lost();
                     if (!status.ok() || gaps->buckets.empty()) return done(std::move(status));
                     CheckSeals(std::move(gaps->buckets), context, done);
                   });
  }

  void CheckSeals(std::vector<uint64_t> buckets, const Context& context, Done done) {
    std::ranges::sort(buckets);
    buckets.erase(std::ranges::unique(buckets).begin(), buckets.end());
    RedisCommands commands;
    for (const uint64_t bucket : buckets) commands.Add({"EXISTS", keys_.Seal(bucket)});
    const auto whole = std::make_shared<bool>(true);
    cluster_->Send(
        std::move(commands), context,
        [whole](size_t /*index*/, const RedisReply& reply) { *whole &= reply.number == 1; },
        [whole, done = std::move(done)](const absl::Status& status) {
          done(status.ok() && !*whole ? Lost() : status);
        });
  }

 private:
  const std::shared_ptr<RedisCluster> cluster_;
  const Keys keys_;
};

class RedisWriter final : public StoreWriter {
 public:
  RedisWriter(std::shared_ptr<RedisCluster> cluster, const v1::StoreConfig& config)
      : cluster_(std::move(cluster)), keys_(config) {}

  absl::StatusOr<bool> Has(std::span<const StoreKey> keys) override {
    // One key says that a chunk is new. All are needed to say that a node has lost none.
    for (const std::span<const StoreKey> some : {keys.last(1), keys}) {
      RedisCommands commands;
      for (const StoreKey& key : some) commands.Add({"EXISTS", keys_.Row(key)});
      const absl::StatusOr<size_t> found = Run(std::move(commands));
      if (!found.ok()) return found.status();
      if (*found < some.size()) return false;
    }
    return true;
  }

  absl::Status Write(std::span<const StoreKey> keys, std::span<const std::byte> rows) override {
    const size_t size = rows.size() / keys.size();
    RedisCommands commands;
    for (size_t i = 0; i < keys.size(); ++i)
      commands.Add(
          {"SET", keys_.Row(keys[i]), {reinterpret_cast<const char*>(&rows[i * size]), size}});
    return Run(std::move(commands)).status();
  }

  absl::Status Finish() override {
    RedisCommands commands;
    for (const uint64_t bucket : keys_.AllBuckets()) commands.Add({"SET", keys_.Seal(bucket), "1"});
    return Run(std::move(commands)).status();
  }

 private:
  // The sum of the replies that are numbers.
  absl::StatusOr<size_t> Run(RedisCommands commands) const {
    size_t sum = 0;
    const auto take = [&sum](size_t /*index*/, const RedisReply& reply) { sum += reply.number; };
    absl::Status status =
        Await([&](Done done) { cluster_->Send(std::move(commands), {}, take, std::move(done)); });
    if (!status.ok()) return status;
    return sum;
  }

  const std::shared_ptr<RedisCluster> cluster_;
  const Keys keys_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<RowStore>> OpenRedisStore(const v1::StoreConfig& config) {
  const absl::StatusOr<std::shared_ptr<RedisCluster>> cluster = Connect(config);
  if (!cluster.ok()) return cluster.status();
  auto store = std::make_shared<RedisStore>(*cluster, config);
  // This also teaches the client where every bucket is.
  absl::Status status =
      Await([&](Done done) { store->CheckSeals(Keys(config).AllBuckets(), {}, std::move(done)); });
  if (!status.ok()) return status;
  return store;
}

absl::StatusOr<std::unique_ptr<StoreWriter>> MakeRedisWriter(const v1::StoreConfig& config) {
  const absl::StatusOr<std::shared_ptr<RedisCluster>> cluster = Connect(config);
  if (!cluster.ok()) return cluster.status();
  return std::make_unique<RedisWriter>(*cluster, config);
}

}  // namespace sparch
