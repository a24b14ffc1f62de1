#include "sparse_arch/stores/redis_cluster.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <deque>
#include <map>
#include <optional>
#include <thread>

#include "base/mutex.h"
#include "base/status.h"

namespace sparch {
namespace {

using Clock = Context::Clock;

constexpr size_t kSlots = 16384;
// A command fails after this many redirects and broken connections.
constexpr int kMaxRetries = 16;
// For this long after a node has failed, commands for it fail at once.
constexpr std::chrono::milliseconds kNodeCooldown(200);
// A connection is replaced if it is still answering a call that ended this long ago.
constexpr std::chrono::milliseconds kMaxStaleReplyLag(200);

// Returns the cluster slot, from the CRC-16/XMODEM of the key or of its {hash tag}.
uint16_t SlotOf(std::string_view key) {
  const size_t open = key.find('{');
  const size_t close = key.find('}', open);
  if (close != std::string_view::npos && close > open + 1)
    key = key.substr(open + 1, close - open - 1);
  unsigned crc = 0;
  for (const char c : key) {
    crc ^= static_cast<unsigned>(static_cast<unsigned char>(c)) << 8;
    for (int bit = 0; bit < 8; ++bit) crc = (crc << 1) ^ ((crc & 0x8000) != 0 ? 0x1021 : 0);
  }
  return crc % kSlots;
}

void AppendCommand(std::initializer_list<std::string_view> words, std::string& out) {
  absl::StrAppend(&out, "*", words.size(), "\r\n");
  for (const std::string_view word : words)
    absl::StrAppend(&out, "$", word.size(), "\r\n", ToAbsl(word), "\r\n");
}

struct Call {
  RedisCommands commands;
  RedisCluster::ReplyHandler on_reply;
  Done done;  // This is null after the call has ended, and later replies are dropped.
  Clock::time_point deadline;
  size_t left = commands.size();
  Clock::time_point ended;
};

struct Command {
  std::shared_ptr<Call> call;  // This is null for AUTH and ASKING, which the client adds.
  size_t index = 0;
  int retries = 0;
  bool timed_out = false;
};

struct Node {
  std::string address;
  std::optional<RedisConnection> connection;
  std::deque<Command> waiting;
  bool has_replied = false;  // This is reset for each connection.
  bool logging_in = false;
  Clock::time_point last_progress;
  Clock::time_point failed_at = Clock::time_point::min();
  absl::Status failure;
};

// The client's event loop. Only Add and Stop may be called from other threads.
class Loop {
 public:
  Loop(RedisCluster::Options options, int wake) : options_(std::move(options)), wake_(wake) {
    for (const std::string& address : options_.nodes) NodeAt(address);
  }
  ~Loop() { close(wake_); }

  void Add(std::shared_ptr<Call> call) {
    const MutexLock lock(mutex_);
    new_calls_.push_back(std::move(call));
    if (new_calls_.size() == 1) eventfd_write(wake_, 1);
  }

  void Stop() {
    stopping_ = true;
    eventfd_write(wake_, 1);
  }

  void Run() {
    // hiredis writes to sockets without MSG_NOSIGNAL.
    sigset_t broken_pipe;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
    while (!stopping_) {
      Poll();
      StartNewCalls();
      Expire();
      while (!unrouted_.empty()) {
        for (Command& command : std::exchange(unrouted_, {})) Route(std::move(command));
      }
    }
  }

 private:
  Node& NodeAt(const std::string& address) {
    const auto found = std::ranges::find(nodes_, address, &Node::address);
    return found != nodes_.end() ? *found : nodes_.emplace_back(Node{address});
  }

  void Poll() {
    std::vector<pollfd> descriptors = {{wake_, POLLIN}};
    Clock::time_point until = Clock::now() + std::chrono::minutes(1);
    for (const Node& node : nodes_) {
      const int events = POLLIN | (node.connection && node.connection->has_output() ? POLLOUT : 0);
      descriptors.push_back(
          {node.connection ? node.connection->descriptor() : -1, static_cast<int16_t>(events)});
      if (!node.waiting.empty()) until = std::min(until, node.last_progress + options_.timeout);
    }
    for (const auto& call : calls_) until = std::min(until, call->deadline);
    const auto wait = std::chrono::ceil<std::chrono::milliseconds>(until - Clock::now());
    poll(descriptors.data(), descriptors.size(), std::max(static_cast<int>(wait.count()), 0));
    now_ = Clock::now();
    for (size_t i = 1; i < descriptors.size(); ++i) {
      if (descriptors[i].revents != 0) HandleEvents(nodes_[i - 1], descriptors[i].revents);
    }
  }

  void HandleEvents(Node& node, int events) {
    absl::Status status;
    if ((events & ~POLLOUT) != 0) {
      absl::Status reply_status;
      status = node.connection->Read([&](const RedisReply& reply) {
        if (reply_status.ok()) reply_status = HandleReply(node, reply);
      });
      if (!reply_status.ok()) status = reply_status;
    }
    if (status.ok() && (events & POLLOUT) != 0) status = node.connection->Write();
    // A connection that has worked may have been closed for being idle, so it gets no cooldown.
    if (!status.ok()) Disconnect(node, status, /*failed=*/!node.has_replied);
  }

  // If this returns an error, the connection is closed.
  absl::Status HandleReply(Node& node, const RedisReply& reply) {
    if (node.waiting.empty()) return absl::UnavailableError(Quote(reply.text));
    Command command = std::move(node.waiting.front());
    node.waiting.pop_front();
    if (std::exchange(node.logging_in, false) && reply.is_error)
      return absl::UnavailableError("it rejected SPARCH_REDIS_USER and SPARCH_REDIS_PASSWORD");
    node.has_replied = true;
    node.last_progress = now_;
    if (command.call == nullptr || !command.call->done) return absl::OkStatus();
    Call& call = *command.call;
    if (!reply.is_error) {
      Node*& owner = owners_[call.commands.slot(command.index)];
      if (owner == nullptr && command.retries == 0) owner = &node;
      call.on_reply(command.index, reply);
      if (--call.left == 0) End(call, absl::OkStatus());
    } else if (reply.text.starts_with("MOVED ") || reply.text.starts_with("ASK ")) {
      Redirect(node, reply.text, std::move(command));
    } else {
      const bool login = reply.text.starts_with("NOAUTH");
      End(call, Failure(node, login ? "it needs SPARCH_REDIS_PASSWORD" : Quote(reply.text)));
    }
    return absl::OkStatus();
  }

  // "MOVED 3999 10.0.0.1:6381" is permanent. "ASK" redirects one command while its slot migrates.
  void Redirect(const Node& from, std::string_view text, Command command) {
    std::string address(text.substr(text.rfind(' ') + 1));
    if (address.starts_with(':')) address.insert(0, from.address, 0, from.address.rfind(':'));
    Node& to = NodeAt(address);
    const bool ask = text.starts_with("ASK");
    if (!ask) owners_[command.call->commands.slot(command.index)] = &to;
    ++command.retries;
    SendTo(to, std::move(command), ask);
  }

  void StartNewCalls() {
    std::vector<std::shared_ptr<Call>> new_calls;
    {
      const MutexLock lock(mutex_);
      eventfd_t ignored = 0;
      eventfd_read(wake_, &ignored);
      new_calls.swap(new_calls_);
    }
    for (const std::shared_ptr<Call>& call : new_calls) {
      calls_.push_back(call);
      for (size_t i = 0; i < call->commands.size(); ++i) Route({call, i});
    }
  }

  // If the slot's owner is unknown or has failed, the command goes to a node that can redirect it.
  void Route(Command command) {
    if (!command.call->done) return;
    Node* node = owners_[command.call->commands.slot(command.index)];
    if (node == nullptr) node = &*std::ranges::min_element(nodes_, {}, &Node::failed_at);
    SendTo(*node, std::move(command), /*ask=*/false);
  }

  void SendTo(Node& node, Command command, bool ask) {
    Call& call = *command.call;
    if (command.retries > kMaxRetries)
      return End(call, Failure(node, "too many redirects or broken connections"));
    if (now_ < node.failed_at + kNodeCooldown) {
      owners_[call.commands.slot(command.index)] = nullptr;
      return End(call, node.failure);
    }
    if (node.waiting.empty()) node.last_progress = now_;
    if (!node.connection) {
      if (const absl::Status status = Connect(node); !status.ok()) {
        node.waiting.push_back(std::move(command));
        return Disconnect(node, status, /*failed=*/true);
      }
    }
    if (ask) SendInternal(node, {"ASKING"});
    node.connection->Append(call.commands.text(command.index));
    node.waiting.push_back(std::move(command));
  }

  absl::Status Connect(Node& node) const {
    absl::StatusOr<RedisConnection> connection = RedisConnection::Open(node.address);
    if (!connection.ok()) return connection.status();
    node.connection = *std::move(connection);
    node.logging_in = !options_.password.empty();
    if (node.logging_in && options_.user.empty()) {
      SendInternal(node, {"AUTH", options_.password});
    } else if (node.logging_in) {
      SendInternal(node, {"AUTH", options_.user, options_.password});
    }
    return absl::OkStatus();
  }

  static void SendInternal(Node& node, std::initializer_list<std::string_view> words) {
    std::string text;
    AppendCommand(words, text);
    node.connection->Append(text);
    node.waiting.emplace_back();
  }

  void Disconnect(Node& node, const absl::Status& reason, bool failed) {
    node.connection.reset();
    node.has_replied = false;
    if (failed) {
      node.failed_at = now_;
      node.failure = Failure(node, std::string(reason.message()));
      std::ranges::replace(owners_, &node, nullptr);
    }
    for (Command& command : std::exchange(node.waiting, {})) {
      if (command.call == nullptr) continue;
      ++command.retries;
      if (absl::IsDeadlineExceeded(reason) && std::exchange(command.timed_out, true)) {
        End(*command.call, node.failure);
      } else {
        unrouted_.push_back(std::move(command));
      }
    }
  }

  void Expire() {
    for (Node& node : nodes_) {
      if (node.waiting.empty()) continue;
      const Call* first = node.waiting.front().call.get();
      if (now_ >= node.last_progress + options_.timeout) {
        Disconnect(
            node, absl::DeadlineExceededError(Cat("no reply in ", options_.timeout.count(), " ms")),
            /*failed=*/true);
      } else if (first != nullptr && !first->done && now_ >= first->ended + kMaxStaleReplyLag) {
        // The node is still answering calls that have ended. Only live ones are sent again.
        Disconnect(node, absl::OkStatus(), /*failed=*/false);
      }
    }
    std::erase_if(calls_, [this](const std::shared_ptr<Call>& call) {
      if (call->done && now_ >= call->deadline)
        End(*call, Failure(SlowestNode(), "no reply within the request's deadline"));
      return !call->done;
    });
  }

  const Node& SlowestNode() const {
    return *std::ranges::min_element(nodes_, {}, [](const Node& node) {
      return std::pair(node.waiting.empty(), node.last_progress);
    });
  }

  static absl::Status Failure(const Node& node, std::string_view reason) {
    return absl::UnavailableError(Cat("Redis node ", Escape(node.address), ": ", reason));
  }

  void End(Call& call, absl::Status status) const {
    call.on_reply = nullptr;
    call.ended = now_;
    if (call.done) std::exchange(call.done, nullptr)(std::move(status));
  }

  const RedisCluster::Options options_;
  const int wake_;
  std::atomic<bool> stopping_ = false;
  Mutex mutex_;
  std::vector<std::shared_ptr<Call>> new_calls_ ABSL_GUARDED_BY(mutex_);

  Clock::time_point now_;
  std::deque<Node> nodes_;
  std::array<Node*, kSlots> owners_{};
  std::vector<std::shared_ptr<Call>> calls_;
  std::vector<Command> unrouted_;
};

class Client final : public RedisCluster {
 public:
  explicit Client(std::shared_ptr<Loop> loop)
      : loop_(std::move(loop)), thread_(&Loop::Run, loop_) {}

  // A call's `done` may destroy the client, so the thread keeps the loop alive.
  ~Client() override {
    loop_->Stop();
    if (thread_.get_id() == std::this_thread::get_id()) thread_.detach();
    if (thread_.joinable()) thread_.join();
  }

  void Send(RedisCommands commands, const Context& context, ReplyHandler on_reply,
            Done done) override {
    // Give up at four fifths of the deadline, so that the reason still reaches the caller.
    Clock::time_point deadline = context.deadline;
    if (deadline != Clock::time_point::max()) deadline -= (deadline - Clock::now()) / 5;
    const std::shared_ptr<Loop> loop = loop_;
    loop->Add(std::make_shared<Call>(
        Call{std::move(commands), std::move(on_reply), std::move(done), deadline}));
  }

 private:
  const std::shared_ptr<Loop> loop_;
  std::thread thread_;
};

}  // namespace

void RedisCommands::Add(std::initializer_list<std::string_view> words) {
  AppendCommand(words, text_);
  starts_.push_back(text_.size());
  slots_.push_back(SlotOf(words.begin()[1]));
}

absl::StatusOr<std::shared_ptr<RedisCluster>> RedisCluster::Get(const Options& options) {
  static Mutex mutex;
  static auto* clients = new std::map<Options, std::weak_ptr<RedisCluster>>;
  const MutexLock lock(mutex);
  std::erase_if(*clients, [](const auto& entry) { return entry.second.expired(); });
  if (std::shared_ptr<RedisCluster> client = (*clients)[options].lock()) return client;
  const int wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (wake < 0) return ErrnoError("eventfd");
  auto client = std::make_shared<Client>(std::make_shared<Loop>(options, wake));
  (*clients)[options] = client;
  return client;
}

}  // namespace sparch
