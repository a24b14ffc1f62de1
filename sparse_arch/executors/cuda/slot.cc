#include "sparse_arch/executors/cuda/slot.h"

namespace sparch::cuda {

absl::StatusOr<std::unique_ptr<Slot>> Slot::Create(const GpuOptions& options) {
  absl::StatusOr<Stream> stream = Stream::Create(options.device);
  if (!stream.ok()) return stream.status();
  std::unique_ptr<Slot> slot(new Slot(options.device, *std::move(stream)));
  absl::Status status = slot->Grow(options.slot_input_bytes, options.slot_output_bytes);
  if (!status.ok()) return status;
  slot->results_.reserve(options.max_waiting);
  return slot;
}

absl::Status Slot::Run(std::span<const Work* const> works, const LaunchSize& total) {
  // Grow by an extra quarter if possible, so that slowly growing requests do not each allocate.
  const auto with_headroom = [](size_t need, size_t have) {
    return need > have ? need + need / 4 : have;
  };
  absl::Status status = Grow(with_headroom(total.input_bytes(), input_bytes_),
                             with_headroom(total.output_bytes, output_bytes_));
  if (absl::IsResourceExhausted(status)) status = Grow(total.input_bytes(), total.output_bytes);
  if (status.ok()) status = UseDevice(device_);
  if (!status.ok()) return status;

  packer_.Begin(total, pinned_inputs_.get(), inputs_.get(), outputs_.get());
  results_.clear();
  for (const Work* work : works) results_.push_back(packer_.Add(*work));

  status = stream_.Copy(inputs_.get(), pinned_inputs_.get(), packer_.packed_bytes(),
                        cudaMemcpyHostToDevice);
  if (status.ok())
    status = Check(LaunchPool(packer_.launch(), stream_.get()), "cudaLaunchKernelEx");
  for (size_t i = 0; i < works.size() && status.ok(); ++i) status = CopyOut(*works[i], results_[i]);
  return status.ok() ? stream_.Wait() : status;
}

absl::Status Slot::Synchronize() const {
  absl::Status status = UseDevice(device_);
  status.Update(stream_.Wait());
  return status;
}

// After a failure the slot keeps its old buffers, so smaller requests still run.
absl::Status Slot::Grow(size_t input_bytes, size_t output_bytes) {
  if (input_bytes > input_bytes_) {
    absl::StatusOr<Memory> inputs = AllocateOnDevice(device_, input_bytes, "a request's inputs");
    if (!inputs.ok()) return inputs.status();
    absl::StatusOr<Memory> pinned = AllocatePinned(device_, input_bytes);
    if (!pinned.ok()) return pinned.status();
    inputs_ = *std::move(inputs);
    pinned_inputs_ = *std::move(pinned);
    input_bytes_ = input_bytes;
  }
  if (output_bytes > output_bytes_) {
    absl::StatusOr<Memory> outputs = AllocateOnDevice(device_, output_bytes, "a request's outputs");
    if (!outputs.ok()) return outputs.status();
    outputs_ = *std::move(outputs);
    output_bytes_ = output_bytes;
  }
  return absl::OkStatus();
}

absl::Status Slot::CopyOut(const Work& work, const std::byte* from) const {
  if (work.sole_writer) {
    return stream_.Copy(work.outputs.data(), from, work.outputs.size(), cudaMemcpyDeviceToHost);
  }
  // Another executor writes the other columns, so copy only those of these tasks.
  for (const PoolTask& task : work.tasks) {
    const size_t element = SizeOf(task.output_type);
    for (uint32_t d = 0; d < task.num_destinations; ++d) {
      const Destination& to = task.destinations[d];
      const bool repeated = d >= task.num_destinations - task.num_repeated;
      const size_t rows = repeated ? task.repeats[task.bags.num_bags] : task.bags.num_bags;
      if (rows == 0) continue;
      std::byte* first = to.base + to.column * element;
      const cudaError_t error = cudaMemcpy2DAsync(
          first, to.row_stride, from + (first - work.outputs.data()), to.row_stride,
          task.table.dim * element, rows, cudaMemcpyDeviceToHost, stream_.get());
      if (error != cudaSuccess) return Check(error, "cudaMemcpy2DAsync");
    }
  }
  return absl::OkStatus();
}

}  // namespace sparch::cuda
