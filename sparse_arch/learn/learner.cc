#include "sparse_arch/learn/learner.h"

#include <algorithm>
#include <cmath>

#include "base/status.h"
#include "kernels/quantize.h"
#include "sparse_arch/model/build_model.h"
#include "sparse_arch/model/staged_update.h"
#include "sparse_arch/stores/open_store.h"

namespace sparch {
namespace {

bool AreFinite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

// Matches FBGEMM's exact optimizers, without weight decay.
void Optimize(Optimizer optimizer, const Learner::Rates& rates, std::span<const float> gradient,
              std::span<float> weights, std::span<float> state) {
  const auto scaled = [&](float moment) {
    return rates.learning_rate / (std::sqrt(moment) + rates.epsilon);
  };
  float rate = rates.learning_rate;
  if (optimizer == Optimizer::kRowwiseAdagrad) {
    float squares = 0;
    for (const float value : gradient) squares += value * value;
    rate = scaled(state[0] += squares / static_cast<float>(gradient.size()));
  }
  for (size_t c = 0; c < weights.size(); ++c) {
    if (optimizer == Optimizer::kAdagrad) rate = scaled(state[c] += gradient[c] * gradient[c]);
    weights[c] -= rate * gradient[c];
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Learner>> Learner::Open(const ModelFolder& folder,
                                                       const std::string& base,
                                                       const Limits& limits) {
  auto placements = OpenAllRows(folder);
  if (!placements.ok()) return placements.status();
  std::unique_ptr<Learner> learner(new Learner(folder, base));
  absl::Status status =
      BuildModel(folder, {.limits = limits, .placements = *std::move(placements)}, learner->model_);
  if (!status.ok()) return status;
  return learner;
}

absl::StatusOr<Learner::Step> Learner::Learn(const Request& request,
                                             std::span<const float> gradients, const Rates& rates,
                                             const Context& context) {
  if (!(rates.learning_rate > 0 && rates.epsilon > 0 &&
        std::isfinite(rates.learning_rate + rates.epsilon)))
    return Invalid("the learning rate and epsilon must be above 0, and finite");
  if (!AreFinite(gradients)) return Invalid("a gradient is not finite");
  // If another publisher takes the sequence number, the step is recomputed on top of its update.
  while (true) {
    if (auto status = CatchUp(); !status.ok()) return status;
    const absl::StatusOr<std::vector<RowGradients>> tables = Backward(model_, request, gradients);
    if (!tables.ok()) return tables.status();
    if (tables->empty()) return Step{log_.sequence()};
    Update update;
    for (const RowGradients& table : *tables) {
      absl::StatusOr<TableUpdate> change = UpdateRows(table, rates);
      if (!change.ok())
        return At(change.status(), "table ", Quote(model_.schema.tables[table.table].name));
      update.tables.push_back(*std::move(change));
    }
    if (auto status = context.Check(); !status.ok()) return status;
    const absl::StatusOr<int64_t> sequence =
        PublishUpdate(folder_, log_.base(), update, log_.sequence() + 1);
    if (sequence.ok()) return Step{*sequence, update.rows()};
    if (!absl::IsAlreadyExists(sequence.status())) return sequence.status();
  }
}

// The learner applies its own updates too only by reading them back from the log.
absl::Status Learner::CatchUp() {
  const absl::Status status = log_.CatchUp([this](const Update& update, int64_t /*sequence*/) {
    absl::StatusOr<StagedUpdate> staged = StagedUpdate::Stage(update, model_);
    if (!staged.ok()) return staged.status();
    overlay_.Add(update);
    return staged->Apply();
  });
  return status.ok() ? status
                     : absl::FailedPreconditionError(Cat("the log is blocked: ", status.message()));
}

absl::StatusOr<TableUpdate> Learner::UpdateRows(const RowGradients& gradients,
                                                const Rates& rates) const {
  const TableInfo& table = model_.schema.tables[gradients.table];
  if (!IsFloat(table.format)) return Invalid("only an FP32, FP16 or BF16 table can be trained");
  if (table.optimizer == Optimizer::kUnknown || table.optimizer == Optimizer::kAdam)
    return Invalid("training needs the optimizer SGD, ADAGRAD or ROWWISE_ADAGRAD");
  const size_t row_bytes = RowBytes(table.format, table.dim);
  const size_t state_values = *table.state_values();
  TableUpdate change{gradients.table, gradients.rows,
                     std::vector<std::byte>(gradients.rows.size() * row_bytes),
                     std::vector<float>(gradients.rows.size() * state_values)};
  std::vector<std::byte> scratch(table.stride);
  std::vector<float> weights(table.dim);
  for (size_t i = 0; i < change.rows.size(); ++i) {
    const std::span state = std::span(change.state).subspan(i * state_values, state_values);
    if (auto status = ReadRow(change.table, change.rows[i], scratch, weights, state); !status.ok())
      return status;
    Optimize(table.optimizer, rates, std::span(gradients.values).subspan(i * table.dim, table.dim),
             weights, state);
    if (!EncodeRow(weights, table.format, &change.weights[i * row_bytes]) || !AreFinite(state))
      return Invalid("the step would leave row ", change.rows[i],
                     " with a value that is not finite");
  }
  return change;
}

absl::Status Learner::ReadRow(size_t table, int64_t number, std::span<std::byte> row,
                              std::span<float> weights, std::span<float> state) const {
  const TableInfo& info = model_.schema.tables[table];
  const std::span<const std::byte> new_weights = overlay_.tables[table].weights.Find(number);
  const std::span<const float> new_state = overlay_.tables[table].state.Find(number);
  const bool old_state = new_state.empty() && info.state_offset > 0;
  if (new_weights.empty() || old_state) {
    if (auto status = folder_.tables[table].ReadRows(number, row); !status.ok()) return status;
  }
  DecodeFloatRow(info.format, new_weights.empty() ? row.data() : new_weights.data(), weights);
  std::ranges::copy(new_state, state.begin());
  if (old_state) DecodeFloatRow(RowFormat::kFp32, &row[info.state_offset], state);
  return absl::OkStatus();
}

}  // namespace sparch
