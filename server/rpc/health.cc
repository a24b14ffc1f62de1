#include "server/rpc/health.h"

#include <grpcpp/health_check_service_interface.h>

#include <algorithm>

#include "health/health.pb.h"

namespace sparch::server {

void Health::Attach(grpc::HealthCheckServiceInterface& service, std::vector<std::string> aliases) {
  const MutexLock lock(mutex_);
  // Links the descriptor in, for reflection.
  grpc::health::v1::HealthCheckRequest::descriptor();
  service_ = &service;
  aliases_ = std::move(aliases);
  PublishAll();
}

void Health::Detach() {
  const MutexLock lock(mutex_);
  service_ = nullptr;
}

void Health::Set(const std::string& name, bool serving) {
  const MutexLock lock(mutex_);
  serving_[name] = serving;
  Publish(name);
}

void Health::SetStopping() {
  const MutexLock lock(mutex_);
  stopping_ = true;
  PublishAll();
}

void Health::SetBroken() {
  const MutexLock lock(mutex_);
  broken_ = true;
  PublishAll();
}

void Health::PublishAll() {
  registry_.SetHealthy(!stopping_ && !broken_);
  registry_.SetLive(!broken_);
  for (const auto& [name, serving] : serving_) Publish(name);
  if (service_ != nullptr) service_->SetServingStatus(kLiveness, !broken_);
}

void Health::Publish(const std::string& name) {
  const bool serving = !stopping_ && !broken_ && serving_.at(name);
  if (name.empty()) registry_.SetReady(serving);
  if (service_ == nullptr || name == kLiveness || std::ranges::count(aliases_, name) > 0) return;
  service_->SetServingStatus(name, serving);
  if (!name.empty()) return;
  for (const std::string& alias : aliases_) service_->SetServingStatus(alias, serving);
}

}  // namespace sparch::server
