#include "sparch/context.h"

#include <future>
#include <memory>

namespace sparch {

absl::Status Await(absl::FunctionRef<void(Done)> start) {
  // The promise is shared, because this function may return while set_value is still running.
  const auto outcome = std::make_shared<std::promise<absl::Status>>();
  std::future<absl::Status> result = outcome->get_future();
  start([outcome](absl::Status status) { outcome->set_value(std::move(status)); });
  return result.get();
}

}  // namespace sparch
