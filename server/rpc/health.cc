#include "server/rpc/health.h"

#include <optional>

#include "server/rpc/events.h"

namespace sparch::server {

// Serves one RPC at a time. On the wire, a Check is a Watch that ends after its first message.
class Health::Call {
 public:
  // These are in the order of health.proto.
  enum class Method : uint8_t { kCheck, kWatch };

  explicit Call(Health& health) : health_(health) {}

  void Listen(Method method) {
    method_ = method;
    rpc_.emplace().context.AsyncNotifyWhenDone(&ended_);
    health_.RequestAsyncServerStreaming(static_cast<int>(method), &rpc_->context, &rpc_->request,
                                        &rpc_->writer, health_.queue_, health_.queue_, &arrived_);
  }

  // Sends the status if it is new. The caller holds the service's lock.
  void Update() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const Response::ServingStatus status = health_.StatusOf(rpc_->request.service());
    if (rpc_->busy || status == rpc_->sent.status()) return;
    rpc_->busy = true;
    rpc_->sent.set_status(status);
    if (method_ == Method::kWatch) {
      rpc_->writer.Write(rpc_->sent, &written_);
    } else if (status == Response::SERVICE_UNKNOWN) {
      rpc_->writer.Finish({grpc::NOT_FOUND, "service name unknown"}, &written_);
    } else {
      rpc_->writer.WriteAndFinish(rpc_->sent, {}, grpc::Status::OK, &written_);
    }
  }

 private:
  struct Rpc {
    Rpc() : writer(&context) {}

    grpc::ServerContext context;
    grpc::health::v1::HealthCheckRequest request;
    grpc::ServerAsyncWriter<Response> writer;
    Response sent;
    bool busy = true;  // Its arrival or a write is on the way through the queue.
    bool ended = false;
  };

  void OnArrived(bool ok) {
    // The server is shutting down, and no other event will come for a call that never started.
    if (!ok) return Recycle();
    health_.calls_.Take(health_)->Listen(method_);
    MutexLock lock(health_.mutex_);
    if (method_ == Method::kWatch) health_.watches_.insert(this);
    rpc_->busy = false;
    GoOn(lock, /*may_write=*/true);
  }

  void OnWritten(bool ok) {
    MutexLock lock(health_.mutex_);
    rpc_->busy = false;
    GoOn(lock, ok && method_ == Method::kWatch);
  }

  void OnEnded() {
    MutexLock lock(health_.mutex_);
    rpc_->ended = true;
    GoOn(lock, /*may_write=*/false);
  }

  void GoOn(MutexLock& lock, bool may_write) ABSL_EXCLUSIVE_LOCKS_REQUIRED(health_.mutex_) {
    if (may_write && !rpc_->ended) return Update();
    health_.watches_.erase(this);
    if (rpc_->ended && !rpc_->busy) lock.Without([this] { Recycle(); });
  }

  void Recycle() {
    rpc_.reset();
    health_.calls_.Return(this);
  }

  Health& health_;
  Event arrived_ = [this](bool ok) { OnArrived(ok); };
  Event written_ = [this](bool ok) { OnWritten(ok); };
  Event ended_ = [this](bool /*ok*/) { OnEnded(); };
  Method method_ = Method::kCheck;
  std::optional<Rpc> rpc_;
};

Health::Health(Registry& registry, std::set<std::string> aliases)
    : registry_(registry), aliases_(std::move(aliases)) {}

Health::~Health() = default;

void Health::Start(grpc::ServerCompletionQueue& queue) {
  queue_ = &queue;
  for (const Call::Method method : {Call::Method::kCheck, Call::Method::kWatch})
    calls_.Take(*this)->Listen(method);
  const MutexLock lock(mutex_);
  Publish();
}

void Health::Drain() { calls_.WaitForAll(); }

void Health::Set(const std::string& name, bool serving) {
  const MutexLock lock(mutex_);
  serving_[name] = serving;
  Publish();
}

void Health::SetStopping() {
  const MutexLock lock(mutex_);
  stopping_ = true;
  Publish();
}

void Health::SetBroken() {
  const MutexLock lock(mutex_);
  broken_ = true;
  Publish();
}

Health::Response::ServingStatus Health::StatusOf(const std::string& name) const {
  const auto found = serving_.find(aliases_.contains(name) ? "" : name);
  if (name != kLiveness && found == serving_.end()) return Response::SERVICE_UNKNOWN;
  const bool serving = !broken_ && (name == kLiveness || (!stopping_ && found->second));
  return serving ? Response::SERVING : Response::NOT_SERVING;
}

void Health::Publish() {
  registry_.SetHealthy(!stopping_ && !broken_);
  registry_.SetLive(!broken_);
  registry_.SetReady(StatusOf("") == Response::SERVING);
  for (Call* watch : watches_) watch->Update();
}

}  // namespace sparch::server
