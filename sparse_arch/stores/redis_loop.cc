#include "sparse_arch/stores/redis_loop.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <list>
#include <optional>
#include <tuple>

#include "base/mutex.h"
#include "base/status.h"
#include "sparse_arch/memory/out_of_memory.h"

namespace sparch {
namespace {

using Clock = Context::Clock;

// A command fails after this many redirects and broken connections.
constexpr int kMaxRetries = 16;
// A command that nodes cannot serve for now is sent this many times, with this pause in between.
constexpr int kMaxRefusals = 5;
constexpr std::chrono::milliseconds kRefusalPause(10);
// For this long after a node has failed, commands for it fail at once.
constexpr std::chrono::milliseconds kNodeCooldown(200);
// A connection is replaced if it is still answering a call that ended this long ago.
constexpr std::chrono::milliseconds kMaxStaleReplyLag(200);
constexpr std::chrono::milliseconds kCancellationCheckInterval(20);

bool StartsWithAny(std::string_view text, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return text.starts_with(prefix); });
}

// Returns true if another node, or the same one a little later, may serve the command.
bool IsTemporaryError(std::string_view error) {
  return StartsWithAny(error, {"CLUSTERDOWN", "LOADING", "MASTERDOWN", "TRYAGAIN", "BUSY "});
}

// Returns an error if `error` means that the node will serve nothing on this connection.
absl::Status CheckConnection(std::string_view error, bool logging_in) {
  if (error.starts_with("NOAUTH")) return absl::UnavailableError("it needs SPARCH_REDIS_PASSWORD");
  if (StartsWithAny(error, {"WRONGPASS", "ERR invalid password"}))
    return absl::UnavailableError("it rejected SPARCH_REDIS_USER and SPARCH_REDIS_PASSWORD");
  // The error for an unknown command repeats its arguments, and so the password.
  if (logging_in || StartsWithAny(error, {"ERR max number of clients", "DENIED"}))
    return absl::UnavailableError(Quote(error.substr(0, error.find(", with args"))));
  return absl::OkStatus();
}

// Interrupts a poll. Name lookups share it, because they may outlast the loop.
struct Wakeup {
  Wakeup() = default;
  Wakeup(const Wakeup&) = delete;
  ~Wakeup() { close(descriptor); }

  void Signal() const { eventfd_write(descriptor, 1); }

  const int descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
};

// `done` is null after the call has ended, and later replies are dropped.
struct Call : RedisLoop::Request {
  explicit Call(RedisLoop::Request request) : RedisLoop::Request(std::move(request)) {}

  size_t left = commands.size();
  Clock::time_point ended;
};

struct Command {
  uint16_t slot() const { return call->commands.slot(index); }

  std::shared_ptr<Call> call;  // This is null for AUTH and ASKING, which the client adds.
  size_t index = 0;
  uint8_t retries = 0;
  uint8_t refusals = 0;
  bool timed_out = false;
  bool asked = false;  // It went to a node that is only importing its slot.
};

struct Node {
  int number = 0;  // in the slot map
  std::string address;
  // The connection collects commands while the name is looked up. A lookup outlasts a timeout.
  std::optional<RedisConnection> connection;
  std::future<absl::StatusOr<std::string>> lookup;
  std::deque<Command> waiting;
  bool has_replied = false;  // This is reset for each connection.
  bool logging_in = false;
  Clock::time_point last_progress;
  // The time of its last failure, refusal or silence, unless it has served a command since.
  Clock::time_point suspected_at = Clock::time_point::min();
  Clock::time_point cooldown_end = Clock::time_point::min();
  absl::Status failure;
};

class Loop final : public RedisLoop {
 public:
  Loop(RedisCluster::Options options, Resolver resolve, std::shared_ptr<RedisSlotMap> slots,
       std::shared_ptr<Wakeup> wakeup)
      : options_(std::move(options)),
        resolve_(std::move(resolve)),
        slots_(std::move(slots)),
        wakeup_(std::move(wakeup)) {}

  void Add(Request request) override {
    Calls one = {std::make_shared<Call>(std::move(request))};
    const MutexLock lock(mutex_);
    new_calls_.splice(new_calls_.end(), one);
    if (new_calls_.size() == 1) wakeup_->Signal();
  }

  void Stop() override {
    stopping_ = true;
    wakeup_->Signal();
  }

  void Run() override {
    while (!stopping_) {
      const absl::Status status = CatchOutOfMemory([this] {
        Poll();
        FinishLookups();
        StartNewCalls();
        Expire();
        RouteAgain();
        return absl::OkStatus();
      });
      if (!status.ok()) FailAll(status);
    }
  }

 private:
  using Calls = std::list<std::shared_ptr<Call>>;

  // The other loop of the client may have added nodes to the map.
  Node& NodeAt(int number) {
    for (auto next = static_cast<int>(nodes_.size()); next <= number; ++next)
      nodes_.push_back({next, slots_->address(next)});
    return nodes_[number];
  }

  void Poll() {
    std::vector<pollfd> descriptors = {{wakeup_->descriptor, POLLIN}};
    now_ = Clock::now();
    Clock::time_point until = refused_.empty() ? now_ + std::chrono::minutes(1) : retry_at_;
    for (const Node& node : nodes_) {
      const int events = POLLIN | (node.connection && node.connection->has_output() ? POLLOUT : 0);
      descriptors.push_back(
          {node.connection ? node.connection->descriptor() : -1, static_cast<int16_t>(events)});
      if (!node.waiting.empty()) until = std::min(until, node.last_progress + options_.timeout);
    }
    for (const auto& call : calls_)
      until = std::min({until, call->deadline, now_ + kCancellationCheckInterval});
    const auto wait = std::chrono::ceil<std::chrono::milliseconds>(until - now_);
    poll(descriptors.data(), descriptors.size(), std::max(static_cast<int>(wait.count()), 0));
    now_ = Clock::now();
    eventfd_t ignored = 0;
    if (descriptors[0].revents != 0) eventfd_read(wakeup_->descriptor, &ignored);
    for (size_t i = 1; i < descriptors.size(); ++i) {
      if (descriptors[i].revents != 0) HandleEvents(nodes_[i - 1], descriptors[i].revents);
    }
  }

  void HandleEvents(Node& node, int events) {
    absl::Status status = (events & POLLOUT) != 0 ? node.connection->Write() : absl::OkStatus();
    // A node that closes the connection may have sent its reason first.
    if ((events & ~POLLOUT) != 0 || !status.ok()) {
      absl::Status reply_status;
      status.Update(node.connection->Read([&](const RedisReply& reply) {
        if (reply_status.ok()) reply_status = HandleReply(node, reply);
      }));
      if (!reply_status.ok()) status = reply_status;
    }
    // A connection that has worked may have been closed for being idle, so it gets no cooldown.
    if (!status.ok()) Disconnect(node, status, /*failed=*/!node.has_replied);
  }

  // If this returns an error, the connection is closed.
  absl::Status HandleReply(Node& node, const RedisReply& reply) {
    if (node.waiting.empty()) return absl::UnavailableError(Quote(reply.text));
    const bool logging_in = std::exchange(node.logging_in, false);
    if (reply.is_error) {
      if (auto status = CheckConnection(reply.text, logging_in); !status.ok()) return status;
    }
    Command command = std::move(node.waiting.front());
    node.waiting.pop_front();
    node.has_replied = true;
    node.last_progress = now_;
    if (command.call == nullptr || !command.call->done) return absl::OkStatus();
    Call& call = *command.call;
    if (reply.is_error && IsTemporaryError(reply.text)) {
      RetryLater(node, reply.text, std::move(command));
    } else if (reply.is_error && StartsWithAny(reply.text, {"MOVED ", "ASK "})) {
      node.suspected_at = Clock::time_point::min();
      Redirect(node, reply.text, std::move(command));
    } else if (call.commands.is_optional(command.index)) {
      Deliver(node, command, reply);
    } else if (reply.is_error) {
      End(call, Failure(node, Quote(reply.text)));
    } else {
      node.suspected_at = Clock::time_point::min();
      if (!command.asked && slots_->owner(command.slot()) == RedisSlotMap::kUnknown)
        slots_->set_owner(command.slot(), node.number);
      Deliver(node, command, reply);
    }
    return absl::OkStatus();
  }

  void Deliver(const Node& node, const Command& command, const RedisReply& reply) const {
    command.call->on_reply(command.index, reply, node.address);
    if (--command.call->left == 0) End(*command.call, absl::OkStatus());
  }

  // "MOVED 3999 10.0.0.1:6381" is permanent. "ASK" redirects one command while its slot migrates.
  void Redirect(const Node& from, std::string_view text, Command command) {
    std::string address(text.substr(text.rfind(' ') + 1));
    if (address.starts_with(':')) address.insert(0, from.address, 0, from.address.rfind(':'));
    Node& to = NodeAt(slots_->FindOrAdd(address));
    command.asked = text.starts_with("ASK");
    if (!command.asked) slots_->set_owner(command.slot(), to.number);
    ++command.retries;
    SendTo(to, std::move(command));
  }

  // The node may have left the cluster or lost its slots, so the next try asks another one.
  void RetryLater(Node& node, std::string_view error, Command command) {
    Suspect(node);
    if (++command.refusals == kMaxRefusals) return End(*command.call, Failure(node, Quote(error)));
    if (refused_.empty()) retry_at_ = now_ + kRefusalPause;
    refused_.push_back(std::move(command));
  }

  void Suspect(Node& node) {
    if (std::exchange(node.suspected_at, now_) != now_) slots_->ForgetSlotsOf(node.number);
  }

  // Returns the calls that were added since the last time, which are now the last of `calls_`.
  Calls::iterator TakeNewCalls() {
    const MutexLock lock(mutex_);
    const auto first = new_calls_.empty() ? calls_.end() : new_calls_.begin();
    calls_.splice(calls_.end(), new_calls_);
    return first;
  }

  void StartNewCalls() {
    for (auto call = TakeNewCalls(); call != calls_.end(); ++call) {
      for (size_t i = 0; i < (*call)->commands.size(); ++i) Route({*call, i});
    }
  }

  void RouteAgain() {
    if (now_ >= retry_at_) {
      for (Command& command : std::exchange(refused_, {})) Route(std::move(command));
    }
    while (!unrouted_.empty()) {
      for (Command& command : std::exchange(unrouted_, {})) Route(std::move(command));
    }
  }

  // If the slot's owner is unknown, the command goes to the node most likely to redirect it.
  void Route(Command command) {
    if (!command.call->done) return;
    command.asked = false;
    NodeAt(slots_->size() - 1);
    const auto doubt = [this](const Node& node) {
      return std::tuple(now_ < node.cooldown_end, node.suspected_at, !node.has_replied);
    };
    const int owner = slots_->owner(command.slot());
    SendTo(owner != RedisSlotMap::kUnknown ? NodeAt(owner)
                                           : *std::ranges::min_element(nodes_, {}, doubt),
           std::move(command));
  }

  void SendTo(Node& node, Command command) {
    Call& call = *command.call;
    if (command.retries > kMaxRetries)
      return End(call, Failure(node, "too many redirects or broken connections"));
    if (now_ < node.cooldown_end) {
      slots_->set_owner(command.slot(), RedisSlotMap::kUnknown);
      return End(call, node.failure);
    }
    if (node.waiting.empty()) node.last_progress = now_;
    const bool is_new = !node.connection;
    if (is_new) BeginConnection(node);
    if (command.asked) SendInternal(node, {"ASKING"});
    node.connection->Append(call.commands.text(command.index));
    node.waiting.push_back(std::move(command));
    if (is_new) Connect(node);
  }

  void BeginConnection(Node& node) const {
    node.connection.emplace();
    node.logging_in = !options_.password.empty();
    if (node.logging_in && options_.user.empty()) {
      SendInternal(node, {"AUTH", options_.password});
    } else if (node.logging_in) {
      SendInternal(node, {"AUTH", options_.user, options_.password});
    }
  }

  // Looks up the node's name, or goes on with that. It opens the connection once the name is known.
  void Connect(Node& node) {
    const absl::StatusOr<RedisAddress> address = RedisAddress::Parse(node.address);
    if (!address.ok()) return Disconnect(node, address.status(), /*failed=*/true);
    if (!node.lookup.valid())
      node.lookup = LookUpHost(address->host, resolve_, [wakeup = wakeup_] { wakeup->Signal(); });
    if (node.lookup.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return;
    const absl::StatusOr<std::string> host = node.lookup.get();
    node.last_progress = now_;
    if (!node.connection) BeginConnection(node);
    const absl::Status status =
        host.ok() ? node.connection->Open({*host, address->port}) : host.status();
    if (!status.ok()) Disconnect(node, status, /*failed=*/true);
  }

  void FinishLookups() {
    for (Node& node : nodes_) {
      if (node.lookup.valid()) Connect(node);
    }
  }

  static void SendInternal(Node& node, RedisWords words) {
    std::string text;
    AppendRedisCommand(words, text);
    node.connection->Append(text);
    node.waiting.emplace_back();
  }

  void Disconnect(Node& node, const absl::Status& reason, bool failed) {
    node.connection.reset();
    node.has_replied = false;
    if (failed) {
      node.failure = Failure(node, std::string(reason.message()));
      if (absl::IsResourceExhausted(reason))
        node.failure = absl::ResourceExhaustedError(node.failure.message());
      node.cooldown_end = now_ + kNodeCooldown;
      Suspect(node);
    }
    // A command fails at its second timeout, unless there is a node that has not been asked yet.
    const bool all_tried = std::ranges::none_of(nodes_, [](const Node& other) {
      return !other.connection && other.suspected_at == Clock::time_point::min();
    });
    for (Command& command : node.waiting) {
      if (command.call == nullptr) continue;
      ++command.retries;
      if (absl::IsDeadlineExceeded(reason) && std::exchange(command.timed_out, true) && all_tried) {
        End(*command.call, node.failure);
      } else {
        unrouted_.push_back(std::move(command));
      }
    }
    node.waiting.clear();
  }

  void Expire() {
    for (Node& node : nodes_) {
      if (node.waiting.empty()) continue;
      const auto own = std::ranges::find_if(
          node.waiting, [](const Command& command) { return command.call != nullptr; });
      const Call* first = own != node.waiting.end() ? own->call.get() : nullptr;
      if (now_ >= node.last_progress + options_.timeout) {
        Disconnect(node,
                   absl::DeadlineExceededError(
                       Cat(Silence(node), " in ", options_.timeout.count(), " ms")),
                   /*failed=*/true);
      } else if (first != nullptr && !first->done && now_ >= first->ended + kMaxStaleReplyLag) {
        // With short deadlines a frozen node never reaches the timeout, so it is noticed here.
        if (now_ >= node.last_progress + kMaxStaleReplyLag) Suspect(node);
        // The node has yet to answer calls that have ended. Only live ones are sent again.
        Disconnect(node, absl::OkStatus(), /*failed=*/false);
      }
    }
    calls_.remove_if([this](const std::shared_ptr<Call>& call) {
      if (call->done && call->cancelled != nullptr && *call->cancelled)
        End(*call, absl::CancelledError("the request was cancelled"));
      if (call->done && now_ >= call->deadline) {
        const Node& node = SlowestNode();
        End(*call, Failure(node, Cat(Silence(node), " within the request's deadline")));
      }
      return !call->done;
    });
  }

  // After a failed allocation the commands and the connections may disagree, so all are dropped.
  void FailAll(const absl::Status& status) {
    for (Node& node : nodes_) {
      node.connection.reset();
      node.has_replied = false;
      node.waiting.clear();
    }
    unrouted_.clear();
    refused_.clear();
    TakeNewCalls();
    for (const std::shared_ptr<Call>& call : calls_) End(*call, status);
    calls_.clear();
  }

  const Node& SlowestNode() const {
    return *std::ranges::min_element(nodes_, {}, [](const Node& node) {
      return std::pair(node.waiting.empty(), node.last_progress);
    });
  }

  static const char* Silence(const Node& node) {
    return node.lookup.valid() ? "no reply from the name server" : "no reply";
  }

  static absl::Status Failure(const Node& node, std::string_view reason) {
    return absl::UnavailableError(Cat("Redis node ", Escape(node.address), ": ", reason));
  }

  void End(Call& call, absl::Status status) const {
    if (!call.done) return;
    call.on_reply = nullptr;
    call.ended = now_;
    std::exchange(call.done, nullptr)(std::move(status));
  }

  const RedisCluster::Options options_;
  const Resolver resolve_;
  const std::shared_ptr<RedisSlotMap> slots_;
  const std::shared_ptr<Wakeup> wakeup_;
  std::atomic<bool> stopping_ = false;
  Mutex mutex_;
  Calls new_calls_ ABSL_GUARDED_BY(mutex_);

  Clock::time_point now_;
  std::deque<Node> nodes_;
  Calls calls_;
  std::vector<Command> unrouted_;
  std::vector<Command> refused_;  // These are routed again at `retry_at_`.
  Clock::time_point retry_at_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<RedisLoop>> RedisLoop::Create(const RedisCluster::Options& options,
                                                             const Resolver& resolve,
                                                             std::shared_ptr<RedisSlotMap> slots) {
  auto wakeup = std::make_shared<Wakeup>();
  if (wakeup->descriptor < 0) return ErrnoError("cannot start a client of Redis");
  return std::make_shared<Loop>(options, resolve, std::move(slots), std::move(wakeup));
}

}  // namespace sparch
