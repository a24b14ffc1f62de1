#include "sparch/devices.h"
#include "sparse_arch/executors/executor.h"

#include "base/status.h"
#include "sparse_arch/executors/cuda/launch_queue.h"
#include "sparse_arch/executors/cuda/row_writer.h"
#include "sparse_arch/executors/cuda/uploader.h"

namespace sparch {
namespace cuda {
namespace {

class CudaExecutor final : public Executor {
 public:
  CudaExecutor(const GpuOptions& options, std::vector<std::unique_ptr<Slot>> slots)
      : device_(options.device),
        uploader_(options.device),
        queue_(LaunchQueue::Start(options, std::move(slots))) {}
  ~CudaExecutor() override { queue_->Stop(); }

  absl::Status CheckRoom(std::span<const TableInfo> tables) override {
    size_t bytes = 0;
    for (const TableInfo& table : tables) bytes += DeviceBytes(table);
    return CheckFreeMemory(device_, bytes, "the model's tables");
  }

  absl::StatusOr<size_t> FreeBytes() override { return FreeMemory(device_); }

  bool works_apart() const override { return true; }

  absl::StatusOr<Table> Load(const TableFile& file) override {
    const MutexLock lock(mutex_);
    return uploader_.Upload(file);
  }

  absl::StatusOr<Write> StageRows(const Table& table, std::span<const int64_t> rows,
                                  const TableView& values) override {
    return writer_.Stage(table, rows, values);
  }

  void Pool(const Work& work, const Context& context, Done done) override {
    queue_->Submit(work, context, std::move(done));
  }

 private:
  const int device_;
  Mutex mutex_;
  Uploader uploader_ ABSL_GUARDED_BY(mutex_);
  RowWriter writer_{device_};
  const std::shared_ptr<LaunchQueue> queue_;
};

absl::Status FindDevice(int device) {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorInsufficientDriver) {
    return absl::FailedPreconditionError(
        Cat("there is no NVIDIA driver, or it is too old for CUDA ", CUDART_VERSION / 1000));
  }
  if (error == cudaErrorNoDevice)
    return absl::FailedPreconditionError("the NVIDIA driver shows no GPU");
  if (error != cudaSuccess) return Check(error, "cudaGetDeviceCount");
  if (device < 0 || device >= count)
    return Invalid("there is no GPU ", device, "; the number of visible GPUs is ", count);
  return UseDevice(device);
}

}  // namespace
}  // namespace cuda

int CountGpus() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

absl::StatusOr<Gpu> OpenGpu(const GpuOptions& options) {
  if (options.slots < 1 || options.max_waiting < 1)
    return Invalid("slots and max_waiting must be positive");
  const int device = options.device;
  cudaDeviceProp properties{};
  absl::Status status = cuda::FindDevice(device);
  if (status.ok())
    status = cuda::Check(cudaGetDeviceProperties(&properties, device), "cudaGetDeviceProperties");
  if (!status.ok()) return status;
  const std::string description =
      Cat("GPU ", device, " (", &properties.name[0], ", sm_", properties.major, properties.minor,
          ", ", FormatBytes(properties.totalGlobalMem), ")");
  status = cuda::Check(cuda::LoadPoolKernel(), "loading the kernel");
  if (!status.ok()) return At(status, description);

  std::vector<std::unique_ptr<cuda::Slot>> slots;
  for (int i = 0; i < options.slots; ++i) {
    auto slot = cuda::Slot::Create(options);
    if (!slot.ok()) return slot.status();
    slots.push_back(*std::move(slot));
  }
  return Gpu{description, std::make_shared<cuda::CudaExecutor>(options, std::move(slots)),
             [device](size_t bytes) { return cuda::AllocatePinnedIfPossible(device, bytes); }};
}

}  // namespace sparch
