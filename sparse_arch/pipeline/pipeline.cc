#include "sparse_arch/pipeline/pipeline.h"

#include <array>

#include "sparch/errors.h"
#include "sparse_arch/memory/out_of_memory.h"

namespace sparch {
namespace {

// The request stays inside the gate until it finishes, so it sees all of an update or none.
absl::Status WaitForUpdate(RequestState& state) {
  state.model.gate.Enter(state.pending.Add());
  return absl::OkStatus();
}

bool Always(const RequestState& /*state*/) { return true; }
bool IsMutable(const RequestState& state) { return state.model.is_mutable; }
bool HasMatrices(const RequestState& state) { return state.model.has_matrices; }
bool HasStores(const RequestState& state) { return state.model.has_stores; }
bool UsesHead(const RequestState& state) { return state.plan->uses_head(); }
bool HasTopK(const RequestState& state) { return state.request.top_k.k > 0; }
bool CopiesReply(const RequestState& state) { return state.layout.copies_reply(); }

// The plan of a request that names more outputs and keys than this is freed, not kept for reuse.
constexpr size_t kMaxKeptNames = 4096;

size_t CountNames(const Request& request) {
  size_t names = request.outputs.size() + request.groups.size();
  for (const GroupSpec& group : request.groups) names += group.keys.size();
  return names;
}

struct Stage {
  absl::Status (*run)(RequestState&);
  bool (*is_needed)(const RequestState&);
};

constexpr std::array kStages = {
    Stage{WaitForUpdate, IsMutable}, Stage{CheckRequest, Always},
    Stage{DeriveIds, HasMatrices},   Stage{ResolveIds, Always},
    Stage{FetchRows, HasStores},     Stage{FetchFallbackRows, HasStores},
    Stage{PoolBags, Always},         Stage{RunHead, UsesHead},
    Stage{SelectTopK, HasTopK},      Stage{CopyToReply, CopiesReply},
};

}  // namespace

void Pipeline::Start(const Request& request, const Context& context, OutputAllocator& allocator,
                     Result& result, Done done) {
  state_.request = request;
  state_.context = context;
  state_.allocator = &allocator;
  state_.result = &result;
  done_ = std::move(done);
  next_stage_ = 0;
  RunStages(absl::OkStatus());
}

bool Pipeline::FindNextStage() {
  while (next_stage_ < kStages.size() && !kStages[next_stage_].is_needed(state_)) ++next_stage_;
  return next_stage_ < kStages.size();
}

void Pipeline::RunStages(absl::Status status) {
  while (status.ok() && FindNextStage()) {
    state_.pending.BeginStage();
    const auto stage = [this] { return kStages[next_stage_++].run(state_); };
    if (!state_.pending.EndStage(CatchOutOfMemory(stage))) return;
    status = state_.pending.TakeStatus();
  }
  Finish(std::move(status));
}

void Pipeline::ResumeAfterWait() {
  absl::Status status = state_.pending.TakeStatus();
  if (!status.ok() || !FindNextStage()) return Finish(std::move(status));
  // It is copied, because the request may finish on another thread before the call returns.
  const Resume resume = state_.context.resume ? state_.context.resume : state_.model.options.defer;
  const auto rest = [this] { RunStages(state_.context.Check()); };
  if (resume) return resume(rest);
  rest();
}

void Pipeline::Finish(absl::Status status) {
  Result& result = *state_.result;
  if (status.ok()) {
    if (!state_.layout.copies_reply()) result.lease = std::move(state_.working_buffer);
    status = CatchOutOfMemory([&] {
      state_.layout.ListReply(result);
      return absl::OkStatus();
    });
  }
  if (absl::IsUnavailable(status) || absl::IsResourceExhausted(status))
    status = WithErrorDetails(std::move(status), {.retryable = true});
  if (state_.model.is_mutable) {
    result.sequence = state_.model.sequence;
    state_.model.gate.Leave();
  }
  state_.working_buffer = {};
  state_.gathered_rows = {};
  state_.arena.Reset();
  if (CountNames(state_.request) > kMaxKeptNames) {
    state_.own_plan.reset();
    state_.layout = {};
  }
  const Done done = std::exchange(done_, nullptr);
  pool_.Return(this);
  done(std::move(status));
}

}  // namespace sparch
