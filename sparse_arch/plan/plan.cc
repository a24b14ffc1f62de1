#include "sparse_arch/plan/plan.h"

#include <algorithm>
#include <tuple>

#include "base/status.h"
#include "sparch/limits.h"

namespace sparch {

absl::Status Plan::CompileRequest(const Schema& schema, const Request& request,
                                  const GraphInputs* head, const GraphInputs* item_graph) {
  Clear();
  absl::Status status = AddReplyOutputs(schema, request, head != nullptr);
  if (status.ok()) status = CheckNamesDiffer();
  if (!status.ok()) return status;
  const auto from_head = [](const Output& each) { return each.head_output.has_value(); };
  if (std::ranges::none_of(outputs_, from_head)) return AddGraphs(schema, nullptr, nullptr);
  return AddGraphs(schema, head, item_graph);
}

absl::Status Plan::CompileItemRow(const Schema& schema, std::span<const uint32_t> lookups,
                                  uint32_t more_columns, const GraphInputs* item_graph) {
  Clear();
  Output& row = outputs_.emplace_back(Output{.name = "item", .request_only = false});
  for (const uint32_t lookup : lookups) {
    places_.push_back({lookup, 0, row.columns});
    row.columns += schema.tables[schema.lookups[lookup].table].dim;
  }
  row.columns += more_columns;
  return AddGraphs(schema, nullptr, item_graph);
}

void Plan::Narrow(const Plan& whole, absl::FunctionRef<bool(uint32_t lookup)> cached,
                  bool without_item_graph) {
  Clear();
  outputs_ = whole.outputs_;
  graph_features_ = whole.graph_features_;
  num_reply_outputs_ = whole.num_reply_outputs_;
  first_item_input_ = whole.first_item_input_;
  num_head_features_ = whole.num_head_features_;
  uses_head_ = whole.uses_head_;
  uses_item_graph_ = whole.uses_item_graph_ && !without_item_graph;
  if (without_item_graph) {
    outputs_.resize(first_item_input_);
    graph_features_.resize(num_head_features_);
  }
  for (const auto& [lookup, places] : whole.steps_) {
    const auto end = std::ranges::lower_bound(places, outputs_.size(), {}, &Place::output);
    if (end != places.begin() && !cached(lookup)) steps_.push_back({lookup, {places.begin(), end}});
  }
  DescribeOutputs();
}

void Plan::Clear() {
  outputs_.clear();
  graph_features_.clear();
  places_.clear();
  steps_.clear();
}

absl::Status Plan::AddGraphs(const Schema& schema, const GraphInputs* head,
                             const GraphInputs* item_graph) {
  uses_head_ = head != nullptr;
  uses_item_graph_ = item_graph != nullptr;
  num_reply_outputs_ = outputs_.size();
  if (auto status = AddGraph(schema, head); !status.ok()) return status;
  first_item_input_ = outputs_.size();
  num_head_features_ = graph_features_.size();
  if (auto status = AddGraph(schema, item_graph); !status.ok()) return status;

  std::ranges::sort(places_, {}, [](const Place& place) {
    return std::tuple(place.lookup, place.output, place.column);
  });
  for (auto first = places_.begin(); first != places_.end();) {
    const auto last = std::find_if(
        first, places_.end(), [&](const Place& place) { return place.lookup != first->lookup; });
    steps_.push_back({first->lookup, {first, last}});
    first = last;
  }
  DescribeOutputs();
  return absl::OkStatus();
}

absl::Status Plan::AddGraph(const Schema& schema, const GraphInputs* graph) {
  if (graph == nullptr) return absl::OkStatus();
  graph_features_.insert(graph_features_.end(), graph->features.begin(), graph->features.end());
  for (const auto& [name, keys, shape] : graph->embeddings) {
    if (keys.empty()) {
      outputs_.emplace_back(shape).name = name;
    } else if (auto status = AddOutput(schema, name, keys, !shape.request_only); !status.ok()) {
      return status;
    }
  }
  return absl::OkStatus();
}

void Plan::DescribeOutputs() {
  has_sequences_ = std::ranges::any_of(outputs_, &Output::sequence);
  for (Output& output : outputs_) output.pooled = false;
  for (const Step& step : steps_) {
    for (const Place& place : step.places) outputs_[place.output].pooled = true;
  }
}

bool Plan::IsDefaultFor(const Request& request) const {
  return request.groups.empty() && FindRanking(request.top_k) < num_reply_outputs_ &&
         (request.outputs.empty() ||
          std::ranges::equal(request.outputs, reply_outputs(), {}, {}, &Output::name));
}

size_t Plan::FindRanking(const TopK& top_k) const {
  if (top_k.output.empty()) return 0;
  const std::span<const Output> reply = reply_outputs();
  return std::ranges::find(reply, top_k.output, &Output::name) - reply.begin();
}

absl::Status Plan::AddReplyOutputs(const Schema& schema, const Request& request, bool has_head) {
  absl::Status status;
  const auto add = [&](std::string_view name) {
    if (status.ok()) status = AddNamed(schema, name, has_head);
  };
  if (!request.outputs.empty() || !request.groups.empty()) {
    std::ranges::for_each(request.outputs, add);
  } else if (has_head) {
    std::ranges::for_each(schema.head_outputs, add, &HeadOutput::name);
  } else {
    std::ranges::for_each(schema.default_outputs, add);
  }
  // The output that a top k ranks by is returned even if the caller did not list it.
  const std::string_view ranking = request.top_k.output;
  if (!ranking.empty() && std::ranges::count(outputs_, ranking, &Output::name) == 0 &&
      std::ranges::count(request.groups, ranking, &GroupSpec::name) == 0) {
    add(ranking);
  }
  for (const GroupSpec& group : request.groups) {
    if (status.ok()) status = AddGroup(schema, group);
  }
  return status;
}

absl::Status Plan::AddNamed(const Schema& schema, std::string_view name, bool has_head) {
  if (const auto index = has_head ? schema.head_output_index.Find(name) : std::nullopt) {
    const HeadOutput& output = schema.head_outputs[*index];
    outputs_.push_back({.name = name,
                        .columns = static_cast<uint32_t>(output.columns()),
                        .request_only = output.request_only,
                        .head_output = index});
    return absl::OkStatus();
  }
  if (const std::optional<uint32_t> group = schema.group_index.Find(name)) {
    return AddOutput(schema, name, schema.groups[*group].keys);
  }
  if (const std::optional<uint32_t> key = schema.key_index.Find(name)) {
    return AddOutput(schema, name, {&*key, 1});
  }
  return Invalid("output ", Quote(name), " is neither a group nor a key of the model",
                 schema.head_outputs.empty() ? "" : ", nor an output of its head",
                 name.ends_with(kLengthsSuffix) ? "; lengths come with their sequence" : "");
}

absl::Status Plan::AddGroup(const Schema& schema, const GroupSpec& group) {
  if (auto status = CheckName("group", group.name); !status.ok()) return status;
  keys_.clear();
  for (const std::string_view name : group.keys) {
    const std::optional<uint32_t> key = schema.key_index.Find(name);
    if (!key) return Invalid("group ", Quote(group.name), ": unknown key ", Quote(name));
    keys_.push_back(*key);
  }
  return AddOutput(schema, group.name, keys_, group.per_candidate);
}

absl::Status Plan::AddOutput(const Schema& schema, std::string_view name,
                             std::span<const uint32_t> keys, bool per_candidate) {
  const auto refuse = [name](const auto&... why) {
    return Invalid("output ", Quote(name), ": ", why...);
  };
  if (keys.empty()) return refuse("it has no keys");
  Output output{name};
  for (const uint32_t key : keys) {
    for (const uint32_t index : schema.keys[key].lookups) {
      const Lookup& lookup = schema.lookups[index];
      const bool sequence = lookup.pooling == Pooling::kNone;
      const bool request_only = schema.features[lookup.feature].request_only;
      if (output.columns > 0 && sequence != output.sequence) {
        return refuse("key ", Quote(schema.keys[key].name), " mixes sequences with pooled results");
      }
      if (output.columns > 0 && sequence && request_only != output.request_only) {
        return refuse("key ", Quote(schema.keys[key].name),
                      " mixes request-only and per-candidate sequences");
      }
      if (output.columns > 0 && lookup.padded_length != output.padded_length) {
        return refuse("key ", Quote(schema.keys[key].name),
                      " mixes sequences that are padded differently");
      }
      if (places_.size() == kMaxPlaces) return refuse("outputs hold over ", kMaxPlaces, " keys");
      places_.push_back({index, static_cast<uint32_t>(outputs_.size()), output.columns});
      output.sequence = sequence;
      output.padded_length = lookup.padded_length;
      output.request_only &= request_only;
      output.columns += schema.tables[lookup.table].dim;
      if (output.columns > kMaxColumns) return refuse("it has over ", kMaxColumns, " columns");
    }
  }
  if (per_candidate && !output.sequence) output.request_only = false;
  outputs_.push_back(output);
  return absl::OkStatus();
}

absl::Status Plan::CheckNamesDiffer() {
  sorted_names_.clear();
  for (const Output& output : outputs_) sorted_names_.emplace_back(output.name, output.sequence);
  std::ranges::sort(sorted_names_);
  for (size_t i = 0; i < sorted_names_.size(); ++i) {
    const std::string_view name = sorted_names_[i].first;
    if (i > 0 && sorted_names_[i - 1].first == name) {
      return Invalid("output ", Quote(name), " is asked for twice");
    }
    if (!name.ends_with(kLengthsSuffix)) continue;
    const std::string_view stem = name.substr(0, name.size() - kLengthsSuffix.size());
    if (std::ranges::binary_search(sorted_names_, std::pair(stem, true))) {
      return Invalid("output ", Quote(name), " clashes with the lengths of sequence ", Quote(stem));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckName(std::string_view kind, std::string_view name) {
  if (name.empty()) return Invalid("a ", kind, " has no name");
  if (name.size() > kMaxNameBytes || !IsPrintable(name)) {
    return Invalid(kind, " ", Quote(name), ": a name is printable UTF-8 of at most ", kMaxNameBytes,
                   " bytes");
  }
  return absl::OkStatus();
}

}  // namespace sparch
