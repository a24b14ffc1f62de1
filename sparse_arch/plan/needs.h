#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "sparse_arch/plan/plan.h"

namespace sparch {

// Collects the sparse and dense features that some results are computed from. A derived feature
// counts as its sources. It reuses its memory.
class Needs {
 public:
  Needs() = default;
  explicit Needs(const Schema& schema) { Reset(schema); }

  void Reset(const Schema& schema) {
    schema_ = &schema;
    sources_.clear();
    added_.assign(schema.features.size() + schema.dense.size(), false);
    uses_id_graph_ = false;
  }

  void Add(const IdSource& source) {
    if (source.kind == IdSource::kGraphOutput) {
      if (std::exchange(uses_id_graph_, true)) return;
      for (const IdSource& input : schema_->id_graph_inputs) Add(input);
      return;
    }
    const bool dense = source.kind == IdSource::kDense;
    const size_t position = source.index + (dense ? schema_->features.size() : 0);
    if (added_[position]) return;
    added_[position] = true;
    const Feature* feature = dense ? nullptr : &schema_->features[source.index];
    if (dense || !feature->ids) return sources_.push_back({source.kind, source.index});
    Add(*feature->ids);
    if (feature->weights) Add(*feature->weights);
  }

  void AddLookup(uint32_t lookup) { Add({IdSource::kFeature, schema_->lookups[lookup].feature}); }

  void AddPlan(const Plan& plan) {
    for (const Plan::Step& step : plan.steps()) AddLookup(step.lookup);
    for (const IdSource& input : plan.graph_features()) Add(input);
  }

  // Each is listed once, and has no columns.
  std::span<const IdSource> sources() const { return sources_; }
  bool uses_id_graph() const { return uses_id_graph_; }

 private:
  const Schema* schema_ = nullptr;
  std::vector<IdSource> sources_;
  std::vector<bool> added_;  // for each feature, and then each dense feature
  bool uses_id_graph_ = false;
};

}  // namespace sparch
