#pragma once

#include <memory>
#include <vector>

#include "sparse_arch/model/model.h"
#include "sparse_arch/updates/update.h"

namespace sparch {

// An update with all of its slow work done, so that applying it is only a copy. It also holds what
// it replaces, so that nothing is freed while requests wait.
class StagedUpdate {
 public:
  // Batches may be reading `model`. Both must outlive the result. Tables in a store are left as
  // they are.
  static absl::StatusOr<StagedUpdate> Stage(const Update& update, Model& model);

  // While no batch runs. If it fails the model is part changed, and the same update mends it.
  absl::Status Apply();

 private:
  StagedUpdate(const Update& update, Model& model)
      : update_(&update), model_(&model), head_(update.head) {}

  absl::Status StageRows(const TableUpdate& change);

  const Update* update_;
  Model* model_;
  std::vector<std::vector<std::byte>> slices_;  // for column shards
  std::vector<Executor::Write> writes_;
  // For each of the update's tables: a larger id map with its changes, or null.
  std::vector<std::unique_ptr<IdMap>> grown_;
  std::shared_ptr<const Head> head_;
};

}  // namespace sparch
