#include "sparse_arch/head/head.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "sparch/limits.h"
#include "sparse_arch/head/feed.h"

namespace sparch {
namespace {

// A trial runs the graph on random inputs, with at most this many candidates.
constexpr int32_t kTrialRows = 7;
constexpr uint32_t kLongestTrialBag = 3;
constexpr size_t kMaxTrialFloats = size_t{1} << 28;

// A slice should take a few milliseconds, and a few megabytes for each of its tensors. With fewer
// rows than the least, matrix products get slow.
constexpr size_t kSliceMultiplications = size_t{1} << 27;
constexpr size_t kSliceValues = size_t{1} << 20;
constexpr size_t kMinSliceCandidates = 128;
constexpr size_t kMaxSliceCandidates = 1024;

std::string ShapeText(std::span<const int64_t> shape) {
  const auto size = [](std::string* out, int64_t each) { *out += each < 0 ? "any" : Cat(each); };
  return Cat("[", absl::StrJoin(shape, ", ", size), "]");
}

// Implements Head::Bind.
class Binder {
 public:
  Binder(Head& head, Schema& schema) : head_(head), schema_(schema) {}

  absl::Status MatchInputs() {
    const std::vector<Graph::Port>& ports = head_.graph->inputs();
    head_.takes_mapping = std::ranges::count(ports, kMappingInput, &Graph::Port::name) > 0;
    for (const Graph::Port& port : ports) {
      absl::StatusOr<Head::Input> input = Match(port.name);
      const absl::Status status = input.ok() ? CheckPort(port, *input) : input.status();
      if (!status.ok()) return At(status, "input ", Quote(port.name));
      head_.inputs.push_back(*input);
    }
    if (head_.embeddings.empty()) return Invalid("it takes none of the model's groups or keys");
    schema_.head_features.assign(features_.begin(), features_.end());
    return absl::OkStatus();
  }

  absl::Status LearnOutputs() {
    const std::vector<Graph::Port>& ports = head_.graph->outputs();
    for (const Graph::Port& port : ports) {
      if (auto status = CheckName("head's output", port.name); !status.ok()) return status;
      if (port.type != DataType::kFp32)
        return Invalid("output ", Quote(port.name), " is not of float32");
      if (IsGroupOrKey(port.name))
        return Invalid("output ", Quote(port.name), " has the name of a group or a key");
    }
    if (ports.empty()) return Invalid("it has no outputs");

    size_t widest = 0;
    for (const Plan::HeadInput& each : head_.embeddings) {
      const uint32_t steps =
          each.shape.sequence ? std::max(each.shape.padded_length, kLongestTrialBag) : 1;
      widest = std::max(widest, size_t{each.shape.columns} * steps);
    }
    for (const DenseFeature& dense : schema_.dense) widest = std::max<size_t>(widest, dense.dim);
    for (const Feature& feature : schema_.features)
      widest = std::max<size_t>(widest, feature.length);
    if (widest * kTrialRows > kMaxTrialFloats)
      return Invalid("an input has ", widest, " values a row");
    values_.resize(widest * kTrialRows);
    if (std::ranges::count(head_.inputs, InputKind::kIds, &Head::Input::kind) > 0)
      ones_.assign(values_.size(), 1);
    std::minstd_rand random(1);
    for (float& value : values_) value = std::uniform_real_distribution<float>(0, 1)(random);

    // There are two trials, so that a fixed size is not mistaken for a count of rows.
    for (std::vector<int32_t> candidates : {std::vector{3, 4}, {2, 1, 2}}) {
      const int32_t total = std::reduce(candidates.begin(), candidates.end());
      if (head_.one_request_at_a_time) candidates = {total};
      const Slice all{0, static_cast<uint32_t>(candidates.size()), 0, static_cast<uint32_t>(total)};
      absl::Status status =
          RunTrial(candidates, all, /*uneven=*/false, [&](size_t i, const Graph::Value& value) {
            return LearnOutput(i, value.shape, std::ssize(candidates), total);
          });
      if (!status.ok()) return status;
    }
    return absl::OkStatus();
  }

  // A trial cannot prove that rows are independent, but it can show that they are not.
  absl::Status ChooseSlices() {
    const std::string declared = head_.graph->Metadata(kIndependentRowsKey);
    head_.independent_rows = declared == "true";
    if (!head_.independent_rows && !declared.empty() && declared != "false") {
      return Invalid("its metadata has ", kIndependentRowsKey, " = ", Quote(declared),
                     ", not \"true\" or \"false\"");
    }
    // The wider tolerance keeps a sensitive graph's rounding from failing the load.
    if (head_.independent_rows &&
        Differ({7}, {{0, 1, 0, 7}}, {{0, 1, 0, 3}, {0, 1, 3, 4, true}}, 1e-3F)) {
      return Invalid("its metadata has ", kIndependentRowsKey,
                     ", but a candidate's outputs change with the other candidates");
    }
    head_.one_request_at_a_time =
        head_.one_request_at_a_time ||
        Differ({3, 4}, {{0, 2, 0, 7}}, {{0, 1, 0, 3}, {1, 1, 3, 4}}, 1e-5F);
    head_.slice_candidates = CandidatesPerSlice();
    return absl::OkStatus();
  }

 private:
  uint32_t CandidatesPerSlice() const {
    size_t values = 1;
    bool shares_request_rows = false;
    for (const Plan::HeadInput& each : head_.embeddings) {
      values += size_t{each.shape.columns} * std::max(each.shape.padded_length, 1U);
      shares_request_rows |= each.shape.request_only;
    }
    for (const DenseFeature& dense : schema_.dense) values += dense.used ? dense.dim : 0;
    const size_t weights = head_.graph->file_bytes() / sizeof(float) + 1;
    // What the graph computes once for each request is computed again for each slice.
    const bool costly = shares_request_rows && head_.graph->Metadata(kCheapRequestsKey) != "true";
    const size_t least = costly ? kMaxSliceCandidates / 2 : kMinSliceCandidates;
    return static_cast<uint32_t>(
        std::clamp(std::min(kSliceMultiplications / weights, kSliceValues / values), least,
                   kMaxSliceCandidates));
  }

  // Runs the graph on a slice of requests with these candidates. Unless `uneven`, every bag has one
  // id.
  absl::Status RunTrial(std::span<const int32_t> candidates, const Slice& slice, bool uneven,
                        Graph::OnOutput on_output) const {
    static constexpr std::array<uint32_t, kTrialRows + 1> kOffsets = {0, 1, 3, 4, 5, 8, 9, 11};
    static constexpr Bags kOnes;
    static constexpr Bags kUneven{.offsets = kOffsets.data()};
    std::vector<HeadFeed::Embedding> embeddings;
    for (const Plan::HeadInput& each : head_.embeddings) {
      const bool room =
          each.shape.padded_length == 0 || each.shape.padded_length >= kLongestTrialBag;
      embeddings.push_back({values_.data(), uneven && room ? &kUneven : &kOnes});
    }
    const std::vector<const float*> dense(schema_.dense.size(), values_.data());
    const std::vector<Bags> matrices(schema_.features.size(), {.ids = ones_.data()});
    std::vector<uint32_t> all(head_.graph->outputs().size());
    std::iota(all.begin(), all.end(), 0);
    Arena arena;
    const HeadFeed feed{head_, schema_, embeddings, dense, candidates, matrices};
    return head_.graph->Run(feed.Inputs(slice, arena), all, on_output, {}, nullptr);
  }

  // Returns every output of a trial in slices, or none if one fails.
  std::vector<std::vector<float>> Results(std::span<const int32_t> candidates,
                                          const std::vector<Slice>& slices, bool uneven) const {
    std::vector<std::vector<float>> outputs(schema_.head_outputs.size());
    for (const Slice& slice : slices) {
      const auto append = [&](size_t i, const Graph::Value& value) {
        if (slice.continues && schema_.head_outputs[i].request_only) return absl::OkStatus();
        const auto* first = static_cast<const float*>(value.data);
        outputs[i].insert(outputs[i].end(), first,
                          first + std::reduce(value.shape.begin(), value.shape.end(), int64_t{1},
                                              std::multiplies()));
        return absl::OkStatus();
      };
      if (!RunTrial(candidates, slice, uneven, append).ok()) return {};
    }
    return outputs;
  }

  // Returns true if two ways to slice some requests give different results, as they do with a
  // softmax over candidates. `tolerance` is a fraction of an output's largest value.
  bool Differ(const std::vector<int32_t>& candidates, const std::vector<Slice>& whole,
              const std::vector<Slice>& cut, float tolerance) const {
    const auto same = [&](const std::vector<float>& together, const std::vector<float>& apart) {
      float largest = 0;
      for (const float value : together) largest = std::max(largest, std::abs(value));
      return std::ranges::equal(together, apart, [&](float a, float b) {
        const bool both_nan = head_.independent_rows && std::isnan(a) && std::isnan(b);
        return a == b || both_nan || std::abs(a - b) <= tolerance * largest;
      });
    };
    return std::ranges::any_of(std::array{false, true}, [&](bool uneven) {
      return !std::ranges::equal(Results(candidates, whole, uneven),
                                 Results(candidates, cut, uneven), same);
    });
  }

  bool IsGroupOrKey(std::string_view name) const {
    return schema_.group_index.Find(name) || schema_.key_index.Find(name);
  }

  absl::StatusOr<Head::Input> Match(std::string_view name) {
    if (name == kMappingInput) return Head::Input{InputKind::kMapping};
    if (const auto dense = schema_.dense_index.Find(name)) {
      schema_.dense[*dense].used = true;
      return Head::Input{InputKind::kDense, *dense};
    }
    if (IsGroupOrKey(name)) return Head::Input{InputKind::kEmbedding, AddEmbedding(name)};
    if (name.ends_with(kLengthsSuffix)) {
      const std::string_view stem = name.substr(0, name.size() - kLengthsSuffix.size());
      if (const uint32_t index = IsGroupOrKey(stem) ? AddEmbedding(stem) : UINT32_MAX;
          index != UINT32_MAX && head_.embeddings[index].shape.sequence) {
        return Head::Input{InputKind::kLengths, index};
      }
    }
    if (const std::optional<uint32_t> feature = FindIdsInput(schema_, name)) {
      features_.insert(*feature);
      return Head::Input{InputKind::kIds, *feature};
    }
    return Invalid("the model has no such group, key, dense feature, or lengths of a sequence",
                   name.ends_with(kIdsSuffix) ? "; only a feature with a length gives ids" : "");
  }

  uint32_t AddEmbedding(std::string_view name) {
    const auto [index, is_new] = embedding_index_.Add(name);
    if (!is_new) return index;
    Plan plan;
    plan.Compile(schema_, {&name, 1}, {}).IgnoreError();  // CompileSchema has checked this output
    for (const Plan::Step& step : plan.steps())
      features_.insert(schema_.lookups[step.lookup].feature);

    const std::optional<uint32_t> group = schema_.group_index.Find(name);
    Plan::HeadInput& added = head_.embeddings.emplace_back(Plan::HeadInput{
        std::string(name),
        group ? schema_.groups[*group].keys : std::vector{*schema_.key_index.Find(name)},
        plan.outputs()[0]});
    added.shape.name = {};
    if (head_.takes_mapping || !added.shape.request_only) return index;
    head_.one_request_at_a_time |= added.shape.sequence;
    added.shape.request_only = added.shape.sequence;
    return index;
  }

  absl::Status CheckPort(const Graph::Port& port, Head::Input& input) const {
    const bool integers = input.kind == InputKind::kLengths || input.kind == InputKind::kMapping;
    const bool ids = input.kind == InputKind::kIds;
    const DataType type = ids ? DataType::kInt64 : DataType::kFp32;
    if (!port.type || (integers ? !IsInteger(*port.type) : *port.type != type))
      return Invalid("it must be of ", integers ? "int32 or " : "",
                     integers || ids ? "int64" : "float32");
    std::vector<int64_t> shape = {-1};
    if (ids) shape.push_back(schema_.features[input.index].length);
    if (input.kind == InputKind::kDense) shape.push_back(schema_.dense[input.index].dim);
    if (input.kind == InputKind::kEmbedding) {
      const Plan::Output& output = head_.embeddings[input.index].shape;
      if (output.padded_length > 0) shape.push_back(output.padded_length);
      shape.push_back(output.columns);
    }
    input.flat = port.shape.size() == 1 && shape.size() == 2 && shape[1] == 1;
    if (input.flat) shape.pop_back();
    // A graph that gets one ranking request at a time may declare that there is only one.
    if (head_.one_request_at_a_time && shape.size() != 2 && !port.shape.empty() &&
        port.shape[0] == 1 && input.kind != InputKind::kDense && !ids &&
        head_.embeddings[input.index].shape.request_only) {
      shape[0] = 1;
    }
    const auto fits = [](int64_t declared, int64_t given) {
      return declared < 0 || declared == given;
    };
    if (port.shape.empty() || std::ranges::equal(port.shape, shape, fits)) return absl::OkStatus();
    return Invalid("the graph wants the shape ", ShapeText(port.shape), ", but the model gives ",
                   ShapeText(shape));
  }

  absl::Status LearnOutput(size_t index, const std::vector<int64_t>& shape, int64_t requests,
                           int64_t candidates) {
    const std::string& name = head_.graph->outputs()[index].name;
    if (index == schema_.head_outputs.size() && !shape.empty() && shape.size() <= 3) {
      schema_.head_output_index.Add(name);
      schema_.head_outputs.push_back(
          {name, shape[0] == requests, {shape.begin() + 1, shape.end()}});
    }
    const HeadOutput* output =
        index < schema_.head_outputs.size() ? &schema_.head_outputs[index] : nullptr;
    if (output == nullptr || shape != output->Shape(requests, candidates)) {
      return Invalid("output ", Quote(name), " has the shape ", ShapeText(shape), " for ", requests,
                     " requests with ", candidates,
                     " candidates; it needs a row of a fixed shape for each of either, and at most "
                     "three dimensions");
    }
    if (output->columns() > 0 && output->columns() <= kMaxColumns) return absl::OkStatus();
    return Invalid("output ", Quote(name), " has ", output->columns(), " values a row");
  }

  Head& head_;
  Schema& schema_;
  NameIndex embedding_index_;
  std::set<uint32_t> features_;
  // Every input of a trial points at one of these. 1 is a likely id, length and mask.
  std::vector<float> values_;
  std::vector<int64_t> ones_;
};

}  // namespace

std::optional<uint32_t> FindIdsInput(const Schema& schema, std::string_view name) {
  if (!name.ends_with(kIdsSuffix)) return std::nullopt;
  name.remove_suffix(kIdsSuffix.size());
  const std::optional<uint32_t> feature = schema.feature_index.Find(name);
  return feature && schema.features[*feature].is_sent_matrix() ? feature : std::nullopt;
}

absl::StatusOr<std::shared_ptr<const Head>> Head::Bind(std::unique_ptr<Graph> graph,
                                                       Schema& schema) {
  auto head = std::make_shared<Head>(Head{std::move(graph)});
  Binder binder(*head, schema);
  absl::Status status = binder.MatchInputs();
  if (status.ok()) status = binder.LearnOutputs();
  if (status.ok()) status = binder.ChooseSlices();
  if (!status.ok()) return status;
  return head;
}

}  // namespace sparch
