#include "sparse_arch/stores/redis_connection.h"

#include <hiredis/hiredis.h>

#include "absl/strings/numbers.h"
#include "base/status.h"

namespace sparch {

absl::StatusOr<RedisConnection> RedisConnection::Open(const std::string& address) {
  const size_t colon = address.rfind(':');
  int port = 0;
  if (colon == std::string::npos || !absl::SimpleAtoi(address.substr(colon + 1), &port) ||
      port < 1 || port > 65535) {
    return Invalid("it is not HOST:PORT");
  }
  std::string host = address.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  RedisConnection connection;
  connection.context_ = {redisConnectNonBlock(host.c_str(), port), redisFree};
  if (connection.context_ == nullptr) return absl::UnavailableError("out of memory");
  if (connection.context_->err != 0) return connection.Failure();
  return connection;
}

int RedisConnection::descriptor() const { return context_->fd; }

void RedisConnection::Append(std::string_view command) {
  redisAppendFormattedCommand(context_.get(), command.data(), command.size());
  has_output_ = true;
}

absl::Status RedisConnection::Write() {
  int all = 0;
  if (redisBufferWrite(context_.get(), &all) != REDIS_OK) return Failure();
  has_output_ = all == 0;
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
  return absl::UnavailableError(Escape(&context_->errstr[0]));
}

}  // namespace sparch
