#include "sparse_arch/stores/redis_connection.h"

#include <hiredis/hiredis.h>
#include <sys/socket.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "absl/strings/numbers.h"
#include "base/status.h"

namespace sparch {

absl::StatusOr<RedisAddress> RedisAddress::Parse(const std::string& text) {
  const size_t colon = text.rfind(':');
  int port = 0;
  if (colon == std::string::npos || !absl::SimpleAtoi(text.substr(colon + 1), &port) || port < 1 ||
      port > 65535) {
    return Invalid("it is not HOST:PORT");
  }
  std::string host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  return RedisAddress{std::move(host), port};
}

absl::Status RedisConnection::Open(const RedisAddress& address) {
  context_ = {redisConnectNonBlock(address.host.c_str(), address.port), redisFree};
  if (context_ == nullptr) return absl::ResourceExhaustedError("out of memory");
  return context_->err != 0 ? Failure() : absl::OkStatus();
}

int RedisConnection::descriptor() const { return context_ != nullptr ? context_->fd : -1; }

absl::Status RedisConnection::Write() {
  const ssize_t count =
      send(context_->fd, output_.data() + written_, output_.size() - written_, MSG_NOSIGNAL);
  if (count < 0 && errno != EAGAIN && errno != EINTR)
    return absl::UnavailableError(std::generic_category().message(errno));
  if (count > 0) written_ += static_cast<size_t>(count);
  // Copying the rest also frees the room that a burst of commands took.
  if (written_ >= output_.size() / 2) output_.substr(std::exchange(written_, 0)).swap(output_);
  return absl::OkStatus();
}

absl::Status RedisConnection::Read(absl::FunctionRef<void(const RedisReply&)> on_reply) {
  if (redisBufferRead(context_.get()) != REDIS_OK) return Failure();
  while (true) {
    void* next = nullptr;
    if (redisGetReplyFromReader(context_.get(), &next) != REDIS_OK) return Failure();
    if (next == nullptr) return absl::OkStatus();
    const std::unique_ptr<redisReply, void (*)(void*)> reply(static_cast<redisReply*>(next),
                                                             freeReplyObject);
    on_reply({reply->type == REDIS_REPLY_ERROR, {reply->str, reply->len}, reply->integer});
  }
}

absl::Status RedisConnection::Failure() const {
  return {context_->err == REDIS_ERR_OOM ? absl::StatusCode::kResourceExhausted
                                         : absl::StatusCode::kUnavailable,
          Escape(&context_->errstr[0])};
}

}  // namespace sparch
