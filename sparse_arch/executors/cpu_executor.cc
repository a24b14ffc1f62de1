#include "sparch/devices.h"
#include "sparse_arch/executors/executor.h"

#include <algorithm>

#include "kernels/cpu/pool.h"
#include "kernels/cpu/prefetch.h"
#include "sparse_arch/executors/thread_team.h"

namespace sparch {
namespace {

// A large request is split into shares that each read and write about this many bytes. A share is
// long enough to be worth waking a thread, and short enough to notice a cancellation soon.
constexpr uint64_t kShareBytes = uint64_t{4} << 20;

uint32_t CountShares(const Work& work) {
  uint64_t bytes = 0;
  uint64_t bags = 0;
  for (const PoolTask& task : work.tasks) {
    bytes += cpu::Cost(task);
    bags += task.bags.num_bags;
  }
  return static_cast<uint32_t>(std::clamp<uint64_t>(bytes / kShareBytes, 1, bags));
}

class CpuExecutor final : public Executor {
 public:
  explicit CpuExecutor(int cores) : cores_(cores), team_(cores) {}

  ThreadTeam* team() override { return &team_; }

  absl::StatusOr<Table> Load(const TableFile& file) override {
    const TableInfo& info = file.info();

    absl::StatusOr<Memory> memory = AllocatePages(info.bytes() + kTableSlack);
    if (!memory.ok()) return memory.status();

    TableReader reader(file);
    std::vector<absl::Status> blocks(reader.blocks());
    // Loading uses separate threads, which inherit the caller's priority and never delay a request.
    const int threads = file.reading().threads > 0 ? file.reading().threads : cores_;
    ThreadTeam readers(static_cast<int>(std::min<size_t>(threads, blocks.size() / 4 + 1)));
    readers.For(static_cast<uint32_t>(blocks.size()), [&](uint32_t b) {
      blocks[b] = reader.Read(b, memory->get() + reader.block(b).first_row * info.stride);
    });
    for (const absl::Status& status : blocks) {
      if (!status.ok()) return status;
    }
    if (auto status = reader.Finish(); !status.ok()) return status;
    return Table{info.ViewAt(memory->get()), *memory, info.bytes(), reader.checksum()};
  }

  absl::StatusOr<Write> StageRows(const Table& table, std::span<const int64_t> rows,
                                  const TableView& values) override {
    return [&table, rows, values] {
      const size_t size = RowBytes(values.format, values.dim);
      const size_t ahead = cpu::PrefetchDepth(size);
      for (size_t i = 0; i < rows.size(); ++i) {
        if (i + ahead < rows.size())
          cpu::Prefetch<cpu::Fetch::kFar>(cpu::RowAddress(table.view, rows[i + ahead]), size);
        std::memcpy(table.memory.get() + static_cast<size_t>(rows[i]) * table.view.stride,
                    values.rows + i * values.stride, size);
      }
      return absl::OkStatus();
    };
  }

  void Pool(const Work& work, const Context& context, Done done) override {
    const uint32_t shares = CountShares(work);
    std::atomic<bool> abandoned = false;
    const std::function<bool()> keep_going = [&] { return context.Checkpoint().ok(); };
    team_.For(shares, [&](uint32_t share) {
      if (abandoned || (share > 0 && !keep_going()) ||
          !cpu::Pool(work.tasks, {share, shares}, keep_going))
        abandoned = true;
    });
    absl::Status status;
    if (abandoned) {
      status = context.Check();
      status.Update(absl::CancelledError("the request was cancelled"));
    }
    done(std::move(status));
  }

 private:
  const int cores_;
  ThreadTeam team_;
};

}  // namespace

std::shared_ptr<Executor> MakeCpuExecutor(int cores) {
  return std::make_shared<CpuExecutor>(cores);
}

}  // namespace sparch
