#include "server/rpc/health.h"

#include <grpcpp/health_check_service_interface.h>

#include "health/health.pb.h"

namespace sparch::server {

void Health::Attach(grpc::HealthCheckServiceInterface& service, std::vector<std::string> aliases) {
  const MutexLock lock(mutex_);
  // Links the descriptor in, for reflection.
  grpc::health::v1::HealthCheckRequest::descriptor();
  service_ = &service;
  aliases_ = std::move(aliases);
  Publish();
}

void Health::Detach() {
  const MutexLock lock(mutex_);
  service_ = nullptr;
}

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

void Health::Publish() {
  const bool healthy = !stopping_ && !broken_;
  registry_.SetReady(healthy && serving_[""]);
  registry_.SetLive(!broken_);
  if (service_ == nullptr) return;
  for (const auto& [name, serving] : serving_) {
    if (name != kLiveness) service_->SetServingStatus(name, healthy && serving);
  }
  for (const std::string& name : aliases_)
    service_->SetServingStatus(name, healthy && serving_[""]);
  service_->SetServingStatus(kLiveness, !broken_);
}

}  // namespace sparch::server
