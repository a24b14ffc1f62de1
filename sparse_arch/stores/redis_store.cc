#include "sparse_arch/stores/redis_store.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numeric>

#include "base/status.h"
#include "sparse_arch/stores/redis_cluster.h"

namespace sparch {
namespace {

constexpr size_t kMaxPieceKeys = 2048;
constexpr size_t kMaxPieceBytes = size_t{1} << 20;

// Rows are spread over buckets, each of which is on one node. A bucket's completion marker is
// written last. It tells an id that the table never had from one that a node has lost.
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
  std::string CompletionMarker(uint64_t bucket) const { return Cat(prefix_, bucket, "}"); }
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

absl::Status MissingRows() {
  return absl::UnavailableError(
      "Redis lacks some of the table's rows; run its `sparch import` again with --refill");
}

class RedisStore final : public RowStore {
 public:
  RedisStore(std::shared_ptr<RedisCluster> cluster, const v1::StoreConfig& config)
      : cluster_(std::move(cluster)), keys_(config) {}

  // A large fetch is sent in pieces, so that it takes little memory and others can interleave.
  void Fetch(const RowFetch& fetch, const Context& context, Done done) override {
    const size_t count = std::clamp<size_t>(kMaxPieceBytes / fetch.part.size(), 1, kMaxPieceKeys);
    if (fetch.keys.size() <= count) return FetchPiece(fetch, context, std::move(done));
    const RowFetch rest = fetch.Part(count, fetch.keys.size());
    FetchPiece(fetch.Part(0, count), context,
               [this, rest, &context, done = std::move(done)](absl::Status status) {
                 status.Update(context.Check());
                 if (!status.ok()) return done(std::move(status));
                 Fetch(rest, context, done);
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
    struct Missing {
      bool lost = false;
      std::vector<uint64_t> buckets;
    };
    const auto missing = std::make_shared<Missing>();
    const auto on_reply = [=, this](size_t index, const RedisReply& reply) {
      const size_t i = index / ranges;
      const size_t r = first_range + index % ranges;
      if (reply.text.size() == fetch.part.ranges[r].size) {
        std::memcpy(fetch.Out(i) + r * fetch.part.ranges[0].size, reply.text.data(),
                    reply.text.size());
      } else if (reply.text.empty() && fetch.found != nullptr) {
        fetch.found[fetch.Slot(i)] = false;
        missing->buckets.push_back(keys_.Bucket(fetch.keys[i]));
      } else {
        missing->lost = true;
      }
    };
    cluster_->Send(std::move(commands), context, on_reply,
                   [this, missing, &context, done = std::move(done)](absl::Status status) {
                     if (status.ok() && missing->lost) status = MissingRows();
                     if (!status.ok() || missing->buckets.empty()) return done(std::move(status));
                     CheckComplete(std::move(missing->buckets), context, done);
                   });
  }

  void CheckComplete(std::vector<uint64_t> buckets, const Context& context, Done done) {
    std::ranges::sort(buckets);
    buckets.erase(std::ranges::unique(buckets).begin(), buckets.end());
    RedisCommands commands;
    for (const uint64_t bucket : buckets) commands.Add({"EXISTS", keys_.CompletionMarker(bucket)});
    const auto complete = std::make_shared<bool>(true);
    cluster_->Send(
        std::move(commands), context,
        [complete](size_t /*index*/, const RedisReply& reply) { *complete &= reply.number == 1; },
        [complete, done = std::move(done)](const absl::Status& status) {
          done(status.ok() && !*complete ? MissingRows() : status);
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
    // One missing key shows that a chunk is new. Only all keys show that no node has lost any.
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
    for (const uint64_t bucket : keys_.AllBuckets())
      commands.Add({"SET", keys_.CompletionMarker(bucket), "1"});
    return Run(std::move(commands)).status();
  }

 private:
  // Sends the commands, waits, and returns the sum of the integer replies.
  absl::StatusOr<size_t> Run(RedisCommands commands) const {
    size_t sum = 0;
    const auto add = [&sum](size_t /*index*/, const RedisReply& reply) { sum += reply.number; };
    absl::Status status =
        Await([&](Done done) { cluster_->Send(std::move(commands), {}, add, std::move(done)); });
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
  // This also teaches the client which node has each bucket.
  absl::Status status = Await(
      [&](Done done) { store->CheckComplete(Keys(config).AllBuckets(), {}, std::move(done)); });
  if (!status.ok()) return status;
  return store;
}

absl::StatusOr<std::unique_ptr<StoreWriter>> MakeRedisWriter(const v1::StoreConfig& config) {
  const absl::StatusOr<std::shared_ptr<RedisCluster>> cluster = Connect(config);
  if (!cluster.ok()) return cluster.status();
  return std::make_unique<RedisWriter>(*cluster, config);
}

}  // namespace sparch
