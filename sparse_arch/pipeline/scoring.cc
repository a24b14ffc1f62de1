#include "sparse_arch/pipeline/scoring.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "sparse_arch/pipeline/top_k.h"

namespace sparch {
namespace {

// Small requests go through the head together, up to this many candidates. That bounds the graph's
// own memory, and the time to notice a cancellation. A request is never split, because a head may
// compare its candidates with each other.
constexpr int64_t kCandidatesPerRun = 1024;

}  // namespace

bool Scoring::IsNeeded(const Schema& schema, const Request& request) {
  if (request.top_k.k != 0 || !request.top_k.output.empty()) return true;
  if (schema.head_outputs.empty()) return false;
  const auto from_head = [&](std::string_view name) {
    return schema.head_output_index.Find(name).has_value();
  };
  return (request.outputs.empty() && request.groups.empty()) ||
         std::ranges::any_of(request.outputs, from_head);
}

void Scoring::Start(const Request& request, const Context& context, OutputAllocator& allocator,
                    Result& result, Done done) {
  request_ = request;
  context_ = context;
  limits_ = context.limits.value_or(model_.limits);
  allocator_ = &allocator;
  result_ = &result;
  done_ = std::move(done);
  caller_ = std::this_thread::get_id();
  result.Reset(model_.schema.features.size());
  if (auto status = Prepare(); !status.ok()) return Finish(std::move(status));
  batches_.Take(model_, batches_)
      ->Start(pooling_, context_, allocator, pooled_,
              [this](absl::Status status) { OnPooled(std::move(status)); });
}

absl::Status Scoring::Prepare() {
  const Schema& schema = model_.schema;
  const auto [by, k] = request_.top_k;
  if (k < 0 || (k == 0 && !by.empty())) return Invalid("top_k: k must be at least 1, not ", k);
  if (IsInteger(request_.output_type)) return Invalid("the output type must be fp32, fp16 or bf16");
  names_.assign(request_.outputs.begin(), request_.outputs.end());
  if (names_.empty() && request_.groups.empty()) {
    for (const HeadOutput& output : schema.head_outputs) names_.push_back(output.name);
    if (names_.empty()) names_.assign(schema.default_outputs.begin(), schema.default_outputs.end());
  }
  if (!by.empty() &&
      std::ranges::count(names_, by) + std::ranges::count(request_.groups, by, &GroupSpec::name) ==
          0)
    names_.push_back(by);

  head_outputs_.clear();
  pooled_names_.clear();
  for (const std::string_view name : names_) {
    const std::optional<uint32_t> output = schema.head_output_index.Find(name);
    if (!output) {
      pooled_names_.push_back(name);
    } else if (std::ranges::count(head_outputs_, *output) +
                   std::ranges::count(request_.groups, name, &GroupSpec::name) >
               0) {
      return Invalid("output ", Quote(name), " is asked for twice");
    } else {
      head_outputs_.push_back(*output);
    }
  }
  groups_.assign(request_.groups.begin(), request_.groups.end());
  for (size_t e = 0; !head_outputs_.empty() && e < model_.head->embeddings.size(); ++e) {
    const Head::Embedding& input = model_.head->embeddings[e];
    const std::span<std::string_view> keys = arena_.Allocate<std::string_view>(input.keys.size());
    std::ranges::uninitialized_copy(input.keys, keys);
    groups_.push_back({input.label, keys, !input.shape.request_only});
  }
  pooling_ = request_;
  pooling_.outputs = pooled_names_;
  pooling_.groups = groups_;
  pooling_.output_type = DataType::kFp32;
  return head_outputs_.empty() ? absl::OkStatus() : CheckHeadLimits();
}

absl::Status Scoring::CheckHeadLimits() const {
  double candidates = 0;
  for (const int32_t count : request_.candidates) {
    if (count > kMaxHeadCandidates)
      return Invalid(count, " candidates are over the limit of ", kMaxHeadCandidates,
                     " in one request to a head");
    candidates += count;
  }
  double bytes = 0;
  for (const uint32_t index : head_outputs_) {
    const HeadOutput& output = model_.schema.head_outputs[index];
    const double rows =
        output.request_only ? static_cast<double>(request_.candidates.size()) : candidates;
    bytes += rows * static_cast<double>(output.columns()) * sizeof(float);
  }
  if (bytes <= static_cast<double>(limits_.max_output_bytes)) return absl::OkStatus();
  return Invalid("the head's outputs would be over the limit of ",
                 FormatBytes(limits_.max_output_bytes));
}

void Scoring::OnPooled(absl::Status status) {
  std::swap(result_->stats, pooled_.stats);
  if (!status.ok()) return Finish(std::move(status));
  // A device's one thread must get on with its next batch.
  if (model_.defer && !head_outputs_.empty() && std::this_thread::get_id() != caller_)
    return model_.defer([this] { Finish(Score()); });
  Finish(Score());
}

absl::Status Scoring::Score() {
  std::span<const Tensor> pooled = pooled_.outputs;
  auto own = pooled.end();
  if (!head_outputs_.empty()) {
    own = std::ranges::find(pooled, model_.head->embeddings[0].label, &Tensor::name);
    absl::Status status = FindDense();
    if (status.ok()) status = RunHead({own, pooled.end()});
    if (!status.ok()) return status;
  }
  reply_.clear();
  auto next_pooled = pooled.begin();
  auto next_score = scores_.begin();
  for (const std::string_view name : names_) {
    reply_.push_back(model_.schema.head_output_index.Find(name) ? *next_score++ : *next_pooled++);
    if (reply_.back().sequence) reply_.push_back(*next_pooled++);
  }
  reply_.insert(reply_.end(), next_pooled, own);
  return Assemble(request_, reply_, limits_, *allocator_, *result_);
}

absl::Status Scoring::FindDense() {
  const Schema& schema = model_.schema;
  const Stats& stats = result_->stats;
  static constexpr float kNothing = 0;
  dense_.assign(schema.dense.size(), nullptr);
  for (const auto& [name, values] : request_.dense_features) {
    const std::optional<uint32_t> index = schema.dense_index.Find(name);
    if (!index) continue;
    const DenseFeature& feature = schema.dense[*index];
    if (dense_[*index] != nullptr) return Invalid("dense feature ", Quote(name), " is sent twice");
    const uint64_t rows = feature.request_only ? stats.requests : stats.candidates;
    if (values.size() != rows * feature.dim * sizeof(float) ||
        reinterpret_cast<uintptr_t>(values.data()) % alignof(float) != 0) {
      return Invalid("dense feature ", Quote(name), " has ", values.size(), " bytes, not ",
                     feature.dim, " aligned floats for each of ", rows,
                     feature.request_only ? " requests" : " candidates");
    }
    dense_[*index] = values.empty() ? &kNothing : reinterpret_cast<const float*>(values.data());
  }
  for (size_t d = 0; d < dense_.size(); ++d) {
    const DenseFeature& feature = schema.dense[d];
    if (dense_[d] != nullptr || !feature.used) continue;
    if (feature.request_only || stats.candidates > 0)
      return Invalid("dense feature ", Quote(feature.name), " is missing");
    dense_[d] = &kNothing;
  }
  return absl::OkStatus();
}

absl::Status Scoring::RunHead(std::span<const Tensor> pooled) {
  const Head& head = *model_.head;
  const Stats& stats = result_->stats;
  const std::span<HeadFeed::Embedding> embeddings =
      arena_.Allocate<HeadFeed::Embedding>(head.embeddings.size());
  auto tensor = pooled.begin();
  for (HeadFeed::Embedding& embedding : embeddings) {
    embedding = {reinterpret_cast<const float*>(tensor->data.data())};
    if ((tensor++)->sequence)
      embedding.lengths = reinterpret_cast<const int32_t*>((tensor++)->data.data());
  }

  scores_.clear();
  const std::span<float*> ends = arena_.Allocate<float*>(head_outputs_.size());
  for (size_t i = 0; i < ends.size(); ++i) {
    const auto& [name, request_only, shape] = model_.schema.head_outputs[head_outputs_[i]];
    const auto rows = static_cast<int64_t>(request_only ? stats.requests : stats.candidates);
    const std::span<float> data =
        arena_.Allocate<float>(rows * model_.schema.head_outputs[head_outputs_[i]].columns());
    ends[i] = data.data();
    scores_.push_back({.name = name,
                       .rank = static_cast<int>(shape.size()) + 1,
                       .rows = rows,
                       .columns = shape.empty() ? 0 : shape.back(),
                       .data = std::as_bytes(data),
                       .steps = shape.size() == 2 ? shape[0] : 1,
                       .per_candidate = !request_only});
  }

  HeadFeed feed(head, model_.schema, embeddings, dense_);
  for (std::span<const int32_t> left = request_.candidates; !left.empty();) {
    size_t requests = 1;
    int64_t candidates = left[0];
    while (!head.one_request_at_a_time &&
           requests < std::min<size_t>(left.size(), kCandidatesPerRun) &&
           candidates + left[requests] <= kCandidatesPerRun) {
      candidates += left[requests++];
    }
    const std::span<const Graph::Value> inputs = feed.Next(left.first(requests));
    left = left.subspan(requests);
    // Many graphs cannot reshape a tensor of no rows.
    if (candidates == 0 && std::ranges::all_of(scores_, &Tensor::per_candidate)) continue;
    if (auto status = context_.Check(); !status.ok()) return status;
    const auto take = [&](size_t i, const Graph::Value& value) {
      const HeadOutput& output = model_.schema.head_outputs[head_outputs_[i]];
      const std::vector<int64_t> shape = output.Shape(static_cast<int64_t>(requests), candidates);
      // squeeze() in a model takes the rows away too, if there is only one.
      const bool squeezed = shape[0] == 1 && value.shape == output.row_shape;
      if (value.shape != shape && !squeezed) {
        return Invalid("the head's output ", Quote(output.name), " has the shape [",
                       absl::StrJoin(value.shape, ", "), "], not [", absl::StrJoin(shape, ", "),
                       "]");
      }
      ends[i] =
          std::copy_n(static_cast<const float*>(value.data), shape[0] * output.columns(), ends[i]);
      return absl::OkStatus();
    };
    if (auto status = head.graph->Run(inputs, head_outputs_, take); !status.ok()) return status;
  }
  return absl::OkStatus();
}

void Scoring::Finish(absl::Status status) {
  if (!status.ok()) {
    result_->outputs.clear();
    result_->lease = {};
  }
  pooled_.lease = {};
  arena_.Reset();
  const Done done = std::exchange(done_, nullptr);
  home_.Return(this);
  done(std::move(status));
}

}  // namespace sparch
