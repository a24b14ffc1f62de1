#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <memory>
#include <span>
#include <vector>

#include "client/region_pool.h"
#include "sparch/reply.h"

namespace sparch::client {

// Holds the memory of a Predict call's reply, and says where each output lies in it.
class Reply::Contents {
 public:
  // Takes `message`, and the region that the request was in, if any. A failure leaves this empty.
  absl::Status Read(grpc::ByteBuffer& message, std::shared_ptr<RegionPool::Region> region);
  void Clear();
  // Reuses the memory of the tensors in `response`.
  void CopyTo(v1::PredictResponse& response) const;

  // Its tensors have no data.
  const v1::PredictResponse& fields() const { return fields_; }
  std::span<const OutputView> outputs() const { return outputs_; }

 private:
  bool Parse();
  absl::Status ListOutputs();

  grpc::ByteBuffer message_;
  std::shared_ptr<RegionPool::Region> region_;
  v1::PredictResponse fields_;
  std::vector<std::vector<std::span<const std::byte>>> pieces_;  // for each output
  std::vector<OutputView> outputs_;
};

}  // namespace sparch::client
