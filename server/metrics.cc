#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include "base/text.h"
#include "sparse_arch/engine.h"
#include "sparse_arch/plan/schema.h"

namespace sparch::server {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Gauge;
using prometheus::Histogram;

const Histogram::BucketBoundaries kSeconds = {50e-6, 100e-6, 250e-6, 500e-6, 1e-3, 2.5e-3, 5e-3,
                                              10e-3, 25e-3,  50e-3,  0.1,    0.25, 1,      5};
const Histogram::BucketBoundaries kCandidates = {0,   1,    4,    16,   64,    128,  256,
                                                 512, 1024, 2048, 4096, 16384, 65536};

void Add(Counter& counter, uint64_t count) {
  if (count > 0) counter.Increment(static_cast<double>(count));
}

}  // namespace

struct Metrics::Families {
  template <typename Metric>
  Family<Metric>& Register(const char* name, const char* help) {
    return prometheus::detail::Builder<Metric>().Name(name).Help(help).Register(*registry);
  }

  Counter& Requests(const std::string& model, absl::StatusCode code) {
    return requests.Add({{"model", model}, {"code", absl::StatusCodeToString(code)}});
  }

  std::shared_ptr<prometheus::Registry> registry = std::make_shared<prometheus::Registry>();
  Family<Counter>& requests =
      Register<Counter>("sparch_requests_total", "Predict RPCs, by gRPC status code.");
  Family<Histogram>& duration =
      Register<Histogram>("sparch_request_duration_seconds",
                          "Time from receiving a Predict RPC to handing its reply to gRPC.");
  Family<Histogram>& candidates =
      Register<Histogram>("sparch_request_candidates", "Candidates per successful Predict RPC.");
  Family<Counter>& ids = Register<Counter>("sparch_feature_ids_total", "Ids received.");
  Family<Counter>& empty_bags =
      Register<Counter>("sparch_feature_empty_bags_total", "Empty bags received.");
  Family<Counter>& out_of_range =
      Register<Counter>("sparch_feature_out_of_range_ids_total",
                        "Ids that were outside their table, under any rule.");
  Family<Counter>& unknown = Register<Counter>(
      "sparch_unknown_features_total", "Features that were ignored because the model lacks them.");
  Family<Gauge>& table_bytes = Register<Gauge>("sparch_table_bytes", "Size of the model's tables.");
  Family<Gauge>& version = Register<Gauge>("sparch_model_version", "The version being served.");
};

class Metrics::Series final : public ModelMetrics {
 public:
  Series(Families& families, const std::string& model, const Schema& schema)
      : families_(families),
        model_(model),
        succeeded_(families.Requests(model, absl::StatusCode::kOk)),
        duration_(families.duration.Add({{"model", model}}, kSeconds)),
        candidates_(families.candidates.Add({{"model", model}}, kCandidates)),
        unknown_(families.unknown.Add({{"model", model}})) {
    for (const Feature& feature : schema.features) {
      const prometheus::Labels labels = {{"model", model}, {"feature", feature.name}};
      features_.push_back({&families.ids.Add(labels), &families.empty_bags.Add(labels),
                           &families.out_of_range.Add(labels)});
    }
  }

  void Record(absl::StatusCode code, std::chrono::nanoseconds time, const Stats& stats) override {
    const bool ok = code == absl::StatusCode::kOk;
    (ok ? succeeded_ : families_.Requests(model_, code)).Increment();
    duration_.Observe(std::chrono::duration<double>(time).count());
    if (ok) candidates_.Observe(static_cast<double>(stats.candidates));
    Add(unknown_, stats.unknown_features);
    for (size_t i = 0; i < features_.size(); ++i) {
      Add(*features_[i].ids, stats.features[i].ids);
      Add(*features_[i].empty_bags, stats.features[i].empty_bags);
      Add(*features_[i].out_of_range, stats.features[i].out_of_range);
    }
  }

 private:
  struct FeatureCounters {
    Counter* ids;
    Counter* empty_bags;
    Counter* out_of_range;
  };

  Families& families_;
  const std::string model_;
  Counter& succeeded_;
  Histogram& duration_;
  Histogram& candidates_;
  Counter& unknown_;
  std::vector<FeatureCounters> features_;
};

Metrics::Metrics() : families_(std::make_unique<Families>()) {}

Metrics::~Metrics() = default;

absl::StatusOr<int> Metrics::Listen(const std::string& address) {
  try {
    exposer_ = std::make_unique<prometheus::Exposer>(address);
  } catch (const std::exception& error) {
    return absl::UnavailableError(Cat("cannot serve metrics on ", address, ": ", error.what()));
  }
  exposer_->RegisterCollectable(families_->registry);
  return exposer_->GetListeningPorts().at(0);
}

std::unique_ptr<ModelMetrics> Metrics::AddModel(const std::string& name, int64_t version,
                                                const Engine& engine, const std::string& device) {
  families_->table_bytes.Add({{"model", name}, {"device", device}})
      .Set(static_cast<double>(engine.table_bytes()));
  families_->version.Add({{"model", name}}).Set(static_cast<double>(version));
  return std::make_unique<Series>(*families_, name, engine.schema());
}

void Metrics::RecordUnrouted(absl::StatusCode code) { families_->Requests("", code).Increment(); }

}  // namespace sparch::server
