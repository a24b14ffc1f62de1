#pragma once

#include <future>
#include <thread>
#include <vector>

#include "sparse_arch/stores/file_store.h"

namespace sparch::test {

// Answers each fetch on a thread of its own, once it is opened.
class DelayedStore final : public RowStore {
 public:
  explicit DelayedStore(TableFile file) : file_(std::move(file)) {}

  void Open(absl::Status outcome = {}) { outcome_.set_value(std::move(outcome)); }

  void Fetch(const RowFetch& fetch, const Context& context, Done done) override {
    fetched.assign(fetch.keys.begin(), fetch.keys.end());
    threads_.emplace_back([=, this, &context, opened = opened_] {
      if (!opened.get().ok()) return done(opened.get());
      file_.Fetch(fetch, context, done);
    });
  }

  std::vector<int64_t> fetched;

 private:
  FileStore file_;
  std::promise<absl::Status> outcome_;
  std::shared_future<absl::Status> opened_ = outcome_.get_future();
  std::vector<std::jthread> threads_;
};

}  // namespace sparch::test
