#include "sparse_arch/pipeline/pipeline.h"

#include <algorithm>

#include "base/status.h"

#include "sparse_arch/pipeline/resolve.h"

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
  limits_ = context.limits.value_or(model_.limits);
  allocator_ = &allocator;
  result_ = &result;
  done_ = std::move(done);
  result.Reset(model_.schema.features.size());

  if (auto status = Prepare(request); !status.ok()) return Finish(std::move(status));
  model_.has_stores ? GatherRows() : Pool();
}

absl::Status Batch::Prepare(const Request& request) {
  if (auto status = context_.Check(); !status.ok()) return status;
  if (IsInteger(request.output_type)) return Invalid("the output type must be fp32, fp16 or bf16");
  output_type_ = request.output_type;
  const Schema& schema = model_.schema;
  gathers_.resize(model_.has_stores ? model_.tables.size() : 0);
  for (Gather& gather : gathers_) gather.Clear();
  plan_ = &model_.default_plan;
  if (!request.outputs.empty() || !request.groups.empty()) {
    plan_ = &own_plan_;
    absl::Status status = own_plan_.Compile(schema, request.outputs, request.groups);
    if (!status.ok()) return status;
  }
  absl::Status status = inputs_.Read(schema, request, limits_, arena_, result_->stats);
  if (!status.ok()) return status;
  const auto lay_out = [&] {
    return layout_.Compute(schema, *plan_, inputs_, bags_, output_type_, limits_);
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
    if (!inputs_.IsNeeded(schema, *plan_, step)) continue;
    if (auto status = inputs_.BagsFor(schema, lookup, bags_[i]); !status.ok()) return status;
    ResolveCounts counts;
    absl::Status status = Resolve(model_, step.lookup, arena_, bags_[i], counts);
    uint64_t& counted = result_->stats.features[lookup.feature].out_of_range;
    counted = std::max(counted, counts.out_of_range);
    if (!status.ok()) return status;
    if (model_.tables[lookup.table].has_store)
      gathers_[lookup.table].Add(lookup, bags_[i], counts.defaults);
    if (schema.features[lookup.feature].request_only)
      result_->stats.saved_lookups += SavedLookups(bags_[i], inputs_.first_candidates());
  }
  return absl::OkStatus();
}

absl::Status Batch::PrepareGathers() {
  size_t bytes = 0;
  for (uint32_t table = 0; table < gathers_.size(); ++table) {
    if (auto status = gathers_[table].FindKeys(model_, table, arena_); !status.ok()) return status;
    bytes += gathers_[table].bytes();
  }
  if (bytes > limits_.max_gathered_bytes) {
    return Invalid("the request's distinct rows on SSD and in Redis take ",
                   OverLimit(bytes, limits_.max_gathered_bytes));
  }
  // From an allocator, so that its cap holds for all requests that are waiting together.
  OutputAllocator& allocator =
      model_.gather_memory != nullptr ? *model_.gather_memory : *allocator_;
  absl::StatusOr<Lease> lease = bytes > 0 ? allocator.Allocate(bytes) : Lease();
  if (!lease.ok()) return At(lease.status(), "gathering rows from SSD or Redis");
  gathered_rows_ = *std::move(lease);
  return absl::OkStatus();
}

void Batch::GatherRows() {
  if (auto status = PrepareGathers(); !status.ok()) return Finish(std::move(status));
  computing_thread_ = std::this_thread::get_id();
  Fork(&Batch::GatherStandIns);
  std::byte* scratch = gathered_rows_.bytes().data();
  for (Gather& gather : gathers_) {
    gather.Fetch(scratch, context_, [this] { return Branch(); });
    scratch += gather.bytes();
  }
  Join(absl::OkStatus());
}

void Batch::GatherStandIns() {
  absl::Status status;
  for (Gather& gather : gathers_) {
    if (status.ok()) status = gather.ReplaceMissing(arena_, result_->stats);
  }
  Fork(&Batch::Pool);
  for (Gather& gather : gathers_) {
    if (status.ok()) gather.FetchStandIns(context_, [this] { return Branch(); });
  }
  Join(std::move(status));
}

void Batch::Pool() {
  if (auto status = context_.Check(); !status.ok()) return Finish(std::move(status));
  absl::StatusOr<Lease> lease = allocator_->Allocate(layout_.total_bytes());
  if (!lease.ok()) return Finish(lease.status());
  result_->lease = *std::move(lease);
  const std::span<std::byte> outputs = result_->lease.bytes().first(layout_.pooled_bytes());

  tasks_by_executor_.resize(model_.executors.size());
  for (std::vector<PoolTask>& tasks : tasks_by_executor_) tasks.clear();
  for (size_t step = 0; step < bags_.size(); ++step) AddTasks(step);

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

// A column shard is one more task, which writes its own columns of each place.
void Batch::AddTasks(size_t step) {
  const Lookup& lookup = model_.schema.lookups[plan_->steps()[step].lookup];
  const std::vector<Shard>& shards = model_.tables[lookup.table].shards;
  for (size_t s = 0; s < shards.size() && bags_[step].num_bags > 0; ++s) {
    PoolTask task{.table = shards[s].resident.view,
                  .bags = bags_[step],
                  .output_type = output_type_,
                  .mean = lookup.pooling == Pooling::kMean};
    if (shards[s].store != nullptr) {
      task.table = gathers_[lookup.table].View(s);
      task.bags = gathers_[lookup.table].Rewritten(bags_[step]);
    }
    if (lookup.pooling == Pooling::kNone)
      task.bags = SequenceAsBags(task.bags, lookup.padded_length, arena_);
    if (task.bags.num_bags == 0) return;
    SetDestinations(plan_->steps()[step], shards[s].columns.begin, task);
    tasks_by_executor_[shards[s].executor].push_back(task);
  }
}

void Batch::SetDestinations(const Plan::Step& step, uint32_t first_column, PoolTask& task) {
  const bool request_only =
      model_.schema.features[model_.schema.lookups[step.lookup].feature].request_only;
  const std::span<Destination> destinations = arena_.Allocate<Destination>(step.places.size());
  task.destinations = destinations.data();
  task.num_destinations = static_cast<uint32_t>(destinations.size());
  size_t plain = 0;
  for (Plan::Place place : step.places) {
    place.column += first_column;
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
  gathered_rows_ = {};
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
  // A store's thread must get on with its reads.
  if (next_ != &Batch::Publish && model_.defer && std::this_thread::get_id() != computing_thread_) {
    return model_.defer([this] {
      computing_thread_ = std::this_thread::get_id();
      (this->*next_)();
    });
  }
  (this->*next_)();
}

}  // namespace sparch
