#include "server/cost_model.h"

#include <algorithm>

namespace sparch::server {
namespace {

// Each new sample moves an average this fraction of the way.
constexpr int kSmoothing = 8;
constexpr int kTrustedSamples = 3;
constexpr std::chrono::seconds kProbeInterval(1);
// Callers choose the kinds, so their number must be bounded.
constexpr size_t kMaxKinds = 1024;

}  // namespace

CostModel::Cost CostModel::Estimate(size_t bytes, uint64_t shape) const {
  const auto found = by_kind_.find({SizeClassOf(bytes), shape});
  if (found == by_kind_.end()) {
    const double scale = std::max(static_cast<double>(bytes), 1.0) / mean_bytes_;
    const std::chrono::duration<double> guess(std::min(mean_seconds_ * scale, 1.0));
    return {std::chrono::duration_cast<Clock::duration>(guess)};
  }
  const Samples& samples = found->second;
  if (samples.count < kTrustedSamples) return {.usual = samples.mean, .measured = true};
  return {samples.mean, samples.low, samples.mean + 2 * samples.deviation, true};
}

void CostModel::Record(size_t bytes, uint64_t shape, Clock::duration time, bool stopped_early,
                       Clock::time_point now) {
  if (stopped_early && time <= Estimate(bytes, shape).usual) return;
  if (by_kind_.size() == kMaxKinds) by_kind_.clear();
  const int overall_weight = by_kind_.empty() ? 1 : kSmoothing;
  mean_bytes_ += (std::max(static_cast<double>(bytes), 1.0) - mean_bytes_) / overall_weight;
  mean_seconds_ += (std::chrono::duration<double>(time).count() - mean_seconds_) / overall_weight;

  Samples& samples = by_kind_[{SizeClassOf(bytes), shape}];
  samples.last_tried = now;
  samples.count = std::min(samples.count + 1, kSmoothing);
  if (samples.count == 1) samples.mean = samples.low = time;
  samples.deviation += (std::chrono::abs(time - samples.mean) - samples.deviation) / samples.count;
  samples.mean += (time - samples.mean) / samples.count;
  // It falls at once and rises slowly, so that one slow request causes no refusal.
  samples.low = std::min(time, samples.low + (samples.mean - samples.low) / (4 * kSmoothing));
}

bool CostModel::TakeProbe(size_t bytes, uint64_t shape, Clock::time_point now) {
  const auto found = by_kind_.find({SizeClassOf(bytes), shape});
  if (found == by_kind_.end()) return true;
  if (now - found->second.last_tried < kProbeInterval) return false;
  found->second.last_tried = now;
  return true;
}

}  // namespace sparch::server
