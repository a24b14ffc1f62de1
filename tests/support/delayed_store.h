#pragma once

#include <algorithm>
#include <future>
#include <thread>
#include <vector>

#include "sparse_arch/files/table_file.h"
#include "sparse_arch/tables/row_store.h"

namespace sparch::test {

// Answers each fetch on a thread of its own, once it is opened.
class DelayedStore final : public RowStore {
 public:
  explicit DelayedStore(TableFile file) : file_(std::move(file)) {}

  void Open(absl::Status outcome = {}) { gate_.set_value(std::move(outcome)); }

  void Fetch(std::span<const int64_t> keys, std::span<std::byte> out, const Context& /*context*/,
             Done done) override {
    fetched.assign(keys.begin(), keys.end());
    threads_.emplace_back([=, this, opened = opened_] {
      absl::Status status = opened.get();
      std::vector<std::byte> row(file_.info().stride);
      const size_t size = out.size() / keys.size();
      for (size_t i = 0; i < keys.size(); ++i) {
        status.Update(file_.ReadRows(keys[i], row));
        std::copy_n(row.begin(), size, &out[i * size]);
      }
      done(status);
    });
  }

  std::vector<int64_t> fetched;

 private:
  TableFile file_;
  std::promise<absl::Status> gate_;
  std::shared_future<absl::Status> opened_ = gate_.get_future();
  std::vector<std::jthread> threads_;
};

}  // namespace sparch::test
