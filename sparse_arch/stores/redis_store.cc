#include "sparse_arch/stores/redis_store.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numeric>
#include <set>

#include "base/mutex.h"
#include "base/status.h"
#include "base/warn.h"
#include "sparse_arch/stores/redis_cluster.h"
#include "sparse_arch/stores/start_fetch.h"

namespace sparch {
namespace {

constexpr size_t kMaxPieceKeys = 2048;
constexpr size_t kMaxPieceBytes = size_t{1} << 20;
// About what a command takes until it is answered: its text, a copy to send, and its place in
// queues.
constexpr size_t kBytesPerCommand = 400;

// Rows are spread over buckets, each of which is on one node. A bucket's completion marker is
// written last. It tells an id that the table never had from one that a node has lost. Each import
// gives the markers a new value.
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

std::shared_ptr<RedisCluster> Connect(const v1::StoreConfig& config) {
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

// Sends the commands and waits for them.
absl::Status CallAndWait(RedisCluster& cluster, RedisCommands commands,
                         const RedisCluster::ReplyHandler& on_reply) {
  return Await([&](const Done& done) {
    if (auto status = cluster.Send(std::move(commands), {}, on_reply, done); !status.ok())
      done(status);
  });
}

// Returns the sum of the commands' integer replies.
absl::StatusOr<size_t> CallAndCount(RedisCluster& cluster, RedisCommands commands) {
  size_t sum = 0;
  const auto add = [&sum](size_t /*index*/, const RedisReply& reply, const std::string& /*node*/) {
    sum += reply.number;
  };
  if (auto status = CallAndWait(cluster, std::move(commands), add); !status.ok()) return status;
  return sum;
}

// What the nodes that hold a table say about evicting its keys, which never expire.
struct Eviction {
  // Adds a question for each node that has a slot of `commands`.
  static void Ask(const RedisCluster& cluster, const RedisCommands& commands,
                  RedisCommands& questions) {
    std::vector<uint16_t> slots(commands.size());
    for (size_t i = 0; i < slots.size(); ++i) slots[i] = commands.slot(i);
    // Hosted services disable CONFIG GET, but allow INFO.
    for (const uint16_t slot : cluster.OneSlotPerNode(std::move(slots)))
      questions.AddOptional(slot, {"INFO", "memory"});
  }

  void AddAnswer(const RedisReply& reply, const std::string& node) {
    constexpr std::string_view kField = "\nmaxmemory_policy:";
    const size_t start = reply.is_error ? std::string_view::npos : reply.text.find(kField);
    if (start == std::string_view::npos) {
      unknown = Cat("cannot read the maxmemory-policy of Redis node ", Escape(node), " with INFO",
                    reply.is_error ? Cat(" (", Quote(reply.text), ")") : "",
                    "; under an allkeys policy, an evicted row would look like an id that the "
                    "table never had");
      return;
    }
    std::string_view policy = reply.text.substr(start + kField.size());
    policy = policy.substr(0, policy.find('\r'));
    if (!policy.starts_with("allkeys-")) return;
    evicts = absl::UnavailableError(
        Cat("Redis node ", Escape(node), " has maxmemory-policy ", Escape(policy),
            ", so an evicted row would look like an id that the table never had; set it to "
            "noeviction, and then run `sparch import` with --refill"));
  }

  absl::Status evicts;  // An error if some node may evict them.
  std::string unknown;  // A warning if some node does not say.
};

struct Survey {
  bool complete = false;
  Eviction eviction;
};

// Asks about every bucket, which also teaches the client which node has each. It fails if the table
// is keyed by id and its keys may be evicted.
absl::StatusOr<Survey> SurveyCluster(RedisCluster& cluster, const v1::StoreConfig& config,
                                     bool ask_about_eviction) {
  const Keys keys(config);
  RedisCommands markers;
  for (const uint64_t bucket : keys.AllBuckets())
    markers.Add({"EXISTS", keys.CompletionMarker(bucket)});
  const absl::StatusOr<size_t> found = CallAndCount(cluster, markers);
  if (!found.ok()) return found.status();
  Survey survey{.complete = *found == markers.size()};
  if (!ask_about_eviction) return survey;

  RedisCommands questions;
  Eviction::Ask(cluster, markers, questions);
  absl::Status status =
      CallAndWait(cluster, std::move(questions),
                  [&](size_t /*index*/, const RedisReply& reply, const std::string& node) {
                    survey.eviction.AddAnswer(reply, node);
                  });
  if (config.keyed_by_id()) status.Update(survey.eviction.evicts);
  if (!status.ok()) return status;
  if (config.keyed_by_id() && !survey.eviction.unknown.empty()) Warn(survey.eviction.unknown);
  return survey;
}

class RedisStore final : public RowStore {
 public:
  RedisStore(std::shared_ptr<RedisCluster> cluster, const v1::StoreConfig& config,
             bool knows_eviction, std::shared_ptr<MemoryLimit> limit)
      : cluster_(std::move(cluster)),
        keys_(config),
        knows_eviction_(knows_eviction),
        limit_(std::move(limit)) {}

  // A large fetch is sent in pieces, so that it takes little memory and others can interleave.
  void Fetch(const RowFetch& fetch, const Context& context, Done done) override {
    StartOrFinish(done, [&] {
      auto pending = std::make_unique<PendingFetch>(
          PendingFetch{fetch, &context, {limit_, MemoryUse::kStores}});
      absl::Status status =
          pending->memory.Resize(PieceSize(fetch) * CommandsPerKey(fetch) * kBytesPerCommand);
      if (!status.ok()) return status;
      pending->done = std::exchange(done, nullptr);
      Advance(pending.release(), absl::OkStatus());
      return status;
    });
  }

 private:
  struct PendingFetch {
    RowFetch rest;
    const Context* context;
    Reservation memory;
    Done done;
    // The replies so far set these.
    std::vector<uint64_t> buckets_of_absent_ids;
    std::set<std::string> marker_values;
    bool lost = false;
    Eviction eviction;
  };

  static size_t PieceSize(const RowFetch& fetch) {
    return std::min(fetch.keys.size(),
                    std::clamp<size_t>(kMaxPieceBytes / fetch.part.size(), 1, kMaxPieceKeys));
  }
  static size_t CommandsPerKey(const RowFetch& fetch) {
    return fetch.part.ranges[0].size > 0 ? 2 : 1;
  }

  // Sends the fetch's next commands, whose completion calls this again, or else ends and deletes
  // it.
  void Advance(PendingFetch* pending, absl::Status status) {
    const bool finished = pending->rest.keys.empty() && pending->buckets_of_absent_ids.empty();
    if (status.ok()) {
      status = CatchOutOfMemory([&] {
        absl::Status outcome = CheckNoneLost(*pending);
        if (!finished) outcome.Update(pending->context->Check());
        if (finished || !outcome.ok()) return outcome;
        return pending->buckets_of_absent_ids.empty() ? SendPiece(pending) : ConfirmAbsent(pending);
      });
    }
    if (status.ok() && !finished) return;
    const Done done = std::move(pending->done);
    delete pending;
    done(std::move(status));
  }

  // An import that has been under an evicting policy stays suspect after the policy is changed.
  absl::Status CheckNoneLost(const PendingFetch& pending) {
    bool lost = pending.lost;
    for (const std::string& value : pending.marker_values) {
      const MutexLock lock(mutex_);
      if (!pending.eviction.evicts.ok()) suspect_imports_.insert(value);
      lost |= suspect_imports_.contains(value);
    }
    if (!pending.eviction.evicts.ok()) return pending.eviction.evicts;
    return lost ? MissingRows() : absl::OkStatus();
  }

  absl::Status SendPiece(PendingFetch* pending) {
    const RowFetch fetch = pending->rest.Part(0, PieceSize(pending->rest));
    pending->rest = pending->rest.Part(fetch.keys.size(), pending->rest.keys.size());
    const auto [header, body] = fetch.part.ranges;
    const size_t ranges = CommandsPerKey(fetch);
    const size_t first_range = 2 - ranges;
    const std::array firsts = {Cat(header.offset), Cat(body.offset)};
    const std::array lasts = {Cat(header.offset + header.size - 1),
                              Cat(body.offset + body.size - 1)};
    RedisCommands commands;
    for (size_t i = 0; i < fetch.keys.size(); ++i) {
      const std::string key = keys_.Row({fetch.found == nullptr, fetch.keys[i]});
      for (size_t r = first_range; r < 2; ++r) commands.Add({"GETRANGE", key, firsts[r], lasts[r]});
      if (fetch.found != nullptr) fetch.found[fetch.Slot(i)] = true;
    }
    const auto on_reply = [=, this](size_t index, const RedisReply& reply,
                                    const std::string& /*node*/) {
      const size_t i = index / ranges;
      const size_t r = first_range + index % ranges;
      if (reply.text.size() == fetch.part.ranges[r].size) {
        std::memcpy(fetch.Out(i) + r * fetch.part.ranges[0].size, reply.text.data(),
                    reply.text.size());
      } else if (reply.text.empty() && fetch.found != nullptr) {
        fetch.found[fetch.Slot(i)] = false;
        pending->buckets_of_absent_ids.push_back(keys_.Bucket(fetch.keys[i]));
      } else {
        pending->lost = true;
      }
    };
    return Send(pending, std::move(commands), on_reply);
  }

  // The table never had an absent id only if its bucket is complete, and its node evicts nothing.
  // The node is asked each time, as its policy may change, or a replica with another may take over.
  absl::Status ConfirmAbsent(PendingFetch* pending) {
    std::vector<uint64_t> buckets = std::exchange(pending->buckets_of_absent_ids, {});
    std::ranges::sort(buckets);
    buckets.erase(std::ranges::unique(buckets).begin(), buckets.end());
    RedisCommands commands;
    for (const uint64_t bucket : buckets)
      commands.Add({"GETRANGE", keys_.CompletionMarker(bucket), "0", "31"});
    if (knows_eviction_) Eviction::Ask(*cluster_, commands, commands);
    const auto on_reply = [pending, markers = buckets.size()](size_t index, const RedisReply& reply,
                                                              const std::string& node) {
      if (index >= markers) return pending->eviction.AddAnswer(reply, node);
      pending->lost |= reply.text.empty();
      pending->marker_values.emplace(reply.text);
    };
    return Send(pending, std::move(commands), on_reply);
  }

  absl::Status Send(PendingFetch* pending, RedisCommands commands,
                    RedisCluster::ReplyHandler on_reply) {
    return cluster_->Send(
        std::move(commands), *pending->context, std::move(on_reply),
        [this, pending](absl::Status status) { Advance(pending, std::move(status)); });
  }

  const std::shared_ptr<RedisCluster> cluster_;
  const Keys keys_;
  const bool knows_eviction_;
  const std::shared_ptr<MemoryLimit> limit_;
  Mutex mutex_;
  std::set<std::string> suspect_imports_ ABSL_GUARDED_BY(mutex_);  // the values of their markers
};

class RedisWriter final : public StoreWriter {
 public:
  RedisWriter(std::shared_ptr<RedisCluster> cluster, const v1::StoreConfig& config, bool may_evict)
      : cluster_(std::move(cluster)), config_(config), may_evict_(may_evict) {}

  absl::StatusOr<bool> Has(std::span<const StoreKey> keys) override {
    // One missing key shows that a chunk is new. Only all keys show that no node has lost any.
    for (const std::span<const StoreKey> some : {keys.last(1), keys}) {
      RedisCommands commands;
      for (const StoreKey& key : some) commands.Add({"EXISTS", keys_.Row(key)});
      const absl::StatusOr<size_t> found = CallAndCount(*cluster_, std::move(commands));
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
    return CallAndCount(*cluster_, std::move(commands)).status();
  }

  bool may_evict() const override { return may_evict_; }

  absl::Status Finish() override {
    const std::string value = Cat(std::chrono::system_clock::now().time_since_epoch().count());
    RedisCommands commands;
    for (const uint64_t bucket : keys_.AllBuckets())
      commands.Add({"SET", keys_.CompletionMarker(bucket), value});
    if (auto status = CallAndCount(*cluster_, std::move(commands)).status(); !status.ok())
      return status;
    const absl::StatusOr<Survey> survey =
        SurveyCluster(*cluster_, config_, /*ask_about_eviction=*/false);
    return survey.ok() && !survey->complete ? MissingRows() : survey.status();
  }

 private:
  const std::shared_ptr<RedisCluster> cluster_;
  const v1::StoreConfig config_;
  const Keys keys_{config_};
  const bool may_evict_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<RowStore>> OpenRedisStore(const v1::StoreConfig& config,
                                                         std::shared_ptr<MemoryLimit> limit) {
  std::shared_ptr<RedisCluster> cluster = Connect(config);
  // A table that is keyed by row number notices every evicted row by itself.
  const absl::StatusOr<Survey> survey = SurveyCluster(*cluster, config, config.keyed_by_id());
  if (!survey.ok()) return survey.status();
  if (!survey->complete) return MissingRows();
  return std::make_shared<RedisStore>(std::move(cluster), config, survey->eviction.unknown.empty(),
                                      std::move(limit));
}

absl::StatusOr<std::unique_ptr<StoreWriter>> MakeRedisWriter(const v1::StoreConfig& config) {
  std::shared_ptr<RedisCluster> cluster = Connect(config);
  const absl::StatusOr<Survey> survey =
      SurveyCluster(*cluster, config, /*ask_about_eviction=*/true);
  if (!survey.ok()) return survey.status();
  const bool may_evict = !survey->eviction.evicts.ok() || !survey->eviction.unknown.empty();
  return std::make_unique<RedisWriter>(std::move(cluster), config, may_evict);
}

}  // namespace sparch
