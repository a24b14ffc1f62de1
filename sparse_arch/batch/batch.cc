#include "sparse_arch/batch/batch.h"

#include <algorithm>

#include "base/status.h"
#include "sparse_arch/batch/gather.h"
#include "sparse_arch/batch/resolve.h"

namespace sparch {
namespace {

uint64_t SavedLookups(const Bags& bags, const uint32_t* first_candidates) {
  uint64_t saved = 0;
  for (uint32_t r = 0; r < bags.num_bags; ++r) {
    const uint64_t candidates = first_candidates[r + 1] - first_candidates[r];
    if (candidates > 1) saved += BagLength(bags, r) * (candidates - 1);
  }
  return saved;
}

}  // namespace

void Batch::Start(const Request& request, const Context& context, OutputAllocator& allocator,
                  Result& result, Done done) {
  context_ = context;
  allocator_ = &allocator;
  result_ = &result;
  done_ = std::move(done);
  result.Reset(model_.schema.features.size());

  if (auto status = Prepare(request); !status.ok()) return Finish(std::move(status));
  MakeTasks();
  GatherRows();
}

absl::Status Batch::Prepare(const Request& request) {
  if (auto status = context_.Check(); !status.ok()) return status;
  if (IsInteger(request.output_type)) return Invalid("the output type must be fp32, fp16 or bf16");
  output_type_ = request.output_type;
  const Schema& schema = model_.schema;
  const Limits limits = context_.limits.value_or(model_.limits);
  plan_ = &model_.default_plan;
  if (!request.outputs.empty() || !request.groups.empty()) {
    plan_ = &own_plan_;
    absl::Status status = own_plan_.Compile(schema, request.outputs, request.groups);
    if (!status.ok()) return status;
  }
  absl::Status status = inputs_.Read(schema, request, limits, arena_, result_->stats);
  if (!status.ok()) return status;
  const auto lay_out = [&] {
    return layout_.Compute(schema, *plan_, inputs_, bags_, output_type_, limits);
  };
  // First with every sequence empty, so that most outputs past the limit are refused before ids
  // are copied.
  bags_.assign(plan_->steps().size(), {});
  status = lay_out();
  if (status.ok()) status = ResolveSteps();
  const bool sequences = std::ranges::any_of(plan_->outputs(), &Plan::Output::sequence);
  return status.ok() && sequences ? lay_out() : status;
}

absl::Status Batch::ResolveSteps() {
  const Schema& schema = model_.schema;
  for (size_t i = 0; i < bags_.size(); ++i) {
    const Plan::Step& step = plan_->steps()[i];
    const Lookup& lookup = schema.lookups[step.lookup];
    const auto has_rows = [&](const Plan::Place& place) {
      return inputs_.candidates() > 0 || plan_->outputs()[place.output].request_only;
    };
    if (!inputs_.WasSent(lookup.feature) && std::ranges::none_of(step.places, has_rows)) continue;

    if (auto status = inputs_.BagsFor(schema, lookup, bags_[i]); !status.ok()) return status;
    uint64_t out_of_range = 0;
    absl::Status status = Resolve(model_, step.lookup, arena_, bags_[i], out_of_range);
    uint64_t& counted = result_->stats.features[lookup.feature].out_of_range;
    counted = std::max(counted, out_of_range);
    if (!status.ok()) return status;
    if (schema.features[lookup.feature].request_only)
      result_->stats.saved_lookups += SavedLookups(bags_[i], inputs_.first_candidates());
  }
  return absl::OkStatus();
}

void Batch::MakeTasks() {
  tasks_.clear();
  for (size_t i = 0; i < bags_.size(); ++i) {
    const Lookup& lookup = model_.schema.lookups[plan_->steps()[i].lookup];
    PoolTask& task =
        tasks_.emplace_back(PoolTask{.table = model_.tables[lookup.table].resident.view,
                                     .bags = bags_[i],
                                     .output_type = output_type_,
                                     .mean = lookup.pooling == Pooling::kMean});
    if (lookup.pooling == Pooling::kNone)
      task.bags = SequenceAsBags(task.bags, lookup.padded_length, arena_);
  }
}

void Batch::GatherRows() {
  tasks_by_table_.resize(model_.tables.size());
  for (size_t i = 0; i < tasks_.size(); ++i) {
    const uint32_t table = model_.schema.lookups[plan_->steps()[i].lookup].table;
    if (model_.tables[table].store != nullptr) tasks_by_table_[table].push_back(&tasks_[i]);
  }
  Fork(&Batch::Pool);
  for (size_t table = 0; table < tasks_by_table_.size(); ++table) {
    if (tasks_by_table_[table].empty()) continue;
    const Gather gather =
        PrepareGather(model_.schema.tables[table], tasks_by_table_[table], arena_);
    tasks_by_table_[table].clear();
    if (gather.keys.empty()) continue;
    model_.tables[table].store->Fetch(gather.keys, gather.rows, context_, Branch());
  }
  Join(absl::OkStatus());
}

void Batch::Pool() {
  if (auto status = context_.Check(); !status.ok()) return Finish(std::move(status));
  absl::StatusOr<Lease> lease = allocator_->Allocate(layout_.total_bytes());
  if (!lease.ok()) return Finish(lease.status());
  result_->lease = *std::move(lease);
  const std::span<std::byte> outputs = result_->lease.bytes().first(layout_.pooled_bytes());

  tasks_by_executor_.resize(model_.executors.size());
  for (std::vector<PoolTask>& tasks : tasks_by_executor_) tasks.clear();
  for (size_t i = 0; i < tasks_.size(); ++i) {
    if (tasks_[i].bags.num_bags == 0) continue;
    const Plan::Step& step = plan_->steps()[i];
    const Lookup& lookup = model_.schema.lookups[step.lookup];
    SetDestinations(step, model_.schema.features[lookup.feature].request_only, tasks_[i]);
    tasks_by_executor_[model_.tables[lookup.table].executor].push_back(tasks_[i]);
  }

  const auto writers =
      std::ranges::count_if(tasks_by_executor_, [](const auto& tasks) { return !tasks.empty(); });
  works_.resize(tasks_by_executor_.size());
  Fork(&Batch::Publish);
  for (size_t e = 0; e < works_.size() && !outputs.empty(); ++e) {
    works_[e] = {tasks_by_executor_[e], outputs, writers == 1};
    if (!works_[e].tasks.empty()) model_.executors[e]->Pool(works_[e], context_, Branch());
  }
  Join(absl::OkStatus());
}

void Batch::SetDestinations(const Plan::Step& step, bool request_only, PoolTask& task) {
  const std::span<Destination> destinations = arena_.Allocate<Destination>(step.places.size());
  task.destinations = destinations.data();
  task.num_destinations = static_cast<uint32_t>(destinations.size());
  size_t plain = 0;
  for (const Plan::Place& place : step.places) {
    const bool repeated = request_only && !plan_->outputs()[place.output].request_only;
    destinations[repeated ? destinations.size() - ++task.num_repeated : plain++] =
        layout_.Locate(place, result_->lease.bytes().data());
  }
  if (task.num_repeated > 0) task.repeats = inputs_.first_candidates();
}

void Batch::Publish() {
  layout_.Publish(*plan_, *result_);
  Finish(absl::OkStatus());
}

void Batch::Finish(absl::Status status) {
  if (!status.ok()) result_->lease = {};
  arena_.Reset();
  const Done done = std::exchange(done_, nullptr);
  home_.Return(this);
  done(std::move(status));
}

void Batch::Fork(Stage next) {
  next_ = next;
  branches_ = 1;
}

Done Batch::Branch() {
  ++branches_;
  return [this](absl::Status status) { Join(std::move(status)); };
}

void Batch::Join(absl::Status status) {
  if (!status.ok()) {
    const MutexLock lock(mutex_);
    failure_.Update(std::move(status));
  }
  if (--branches_ > 0) return;
  absl::Status failure;
  {
    const MutexLock lock(mutex_);
    std::swap(failure, failure_);
  }
  if (!failure.ok()) return Finish(std::move(failure));
  (this->*next_)();
}

}  // namespace sparch
