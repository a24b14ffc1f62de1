#include "tests/support/cuda_simulator/grid.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <vector>

#include "tests/support/cuda_simulator/fiber.h"

namespace sparch::simulator {
namespace {

constexpr unsigned kWarpThreads = 32;

// A point that a number of threads must all reach, again and again.
struct Meeting {
  unsigned arrived = 0;
  uint64_t round = 0;
};

struct Warp {
  Meeting meeting;
  // By the round's parity, since a fast lane is into the next while a slow one still reads.
  std::array<std::array<uint32_t, kWarpThreads>, 2> values{};
};

struct Thread {
  Fiber* fiber = nullptr;
  bool running = false;  // inside the kernel
  const Meeting* awaited = nullptr;
  uint64_t awaited_round = 0;
};

// Fibers are kept from launch to launch.
std::array<Thread, kMaxBlockThreads> threads;

class Grid;
Grid* current = nullptr;

class Grid {
 public:
  Grid(unsigned block_threads, const std::function<void()>& body, const Machine& machine,
       AddressSpace& memory, int device)
      : size_(block_threads), body_(body), machine_(machine), memory_(memory), device_(device) {}

  cudaError_t Run(unsigned blocks) {
    for (const unsigned block : Turns(blocks)) {
      blockIdx.x = block;
      RunBlock();
      if (fault_ != cudaSuccess) break;
    }
    return fault_;
  }

  void* Access(const void* address, size_t bytes) {
    if (reinterpret_cast<uintptr_t>(address) % bytes != 0) return Fault(cudaErrorMisalignedAddress);
    void* real = memory_.Find(device_, address, bytes);
    return real != nullptr ? real : Fault(cudaErrorIllegalAddress);
  }

  void Barrier() {
    if (!machine_.drop_barriers) Meet(barrier_, size_);
  }

  uint32_t ShuffleXor(unsigned mask, uint32_t value, int distance) {
    const unsigned lane = threadIdx.x % kWarpThreads;
    if (mask != 0xFFFFFFFF || distance < 0 || distance >= static_cast<int>(kWarpThreads)) {
      Fault(cudaErrorLaunchFailure);
      return 0;
    }
    Warp& warp = warps_[threadIdx.x / kWarpThreads];
    auto& values = warp.values[warp.meeting.round % 2];
    values[lane] = value;
    Meet(warp.meeting, kWarpThreads);
    return values[lane ^ static_cast<unsigned>(distance)];
  }

 private:
  void* Fault(cudaError_t error) {
    if (fault_ == cudaSuccess) fault_ = error;
    return nullptr;
  }

  std::vector<unsigned> Turns(unsigned count) {
    std::vector<unsigned> turns(count);
    std::iota(turns.begin(), turns.end(), 0);
    if (machine_.order == Order::kDescending) std::ranges::reverse(turns);
    if (machine_.order == Order::kShuffled) std::ranges::shuffle(turns, random_);
    return turns;
  }

  // After a fault nobody waits, so that every thread runs to its end.
  void Meet(Meeting& meeting, unsigned expected) {
    if (++meeting.arrived == expected) {
      meeting = {0, meeting.round + 1};
    } else if (fault_ == cudaSuccess) {
      Thread& self = threads[threadIdx.x];
      self.awaited = &meeting;
      self.awaited_round = meeting.round;
      self.fiber->Yield();
    }
  }

  static void Start(Thread& thread) {
    thread.running = true;
    thread.awaited = nullptr;
    if (thread.fiber != nullptr) return;
    thread.fiber = new Fiber([&thread] {
      while (true) {
        current->body_();
        thread.running = false;
        thread.fiber->Yield();
      }
    });
  }

  void RunBlock() {
    std::vector<unsigned> turns = Turns(size_);
    for (const unsigned index : turns) Start(threads[index]);
    while (!turns.empty()) {
      bool moved = false;
      for (const unsigned index : turns) {
        const Thread& thread = threads[index];
        const bool blocked =
            thread.awaited != nullptr && thread.awaited->round == thread.awaited_round;
        if (blocked && fault_ == cudaSuccess) continue;
        threadIdx.x = index;
        thread.fiber->Resume();
        moved = true;
      }
      // Some threads wait at a barrier or a shuffle that the others never reach.
      if (!moved) Fault(cudaErrorLaunchFailure);
      std::erase_if(turns, [](unsigned index) { return !threads[index].running; });
    }
  }

  const unsigned size_;
  const std::function<void()>& body_;
  const Machine& machine_;
  AddressSpace& memory_;
  const int device_;
  std::minstd_rand random_{1};
  cudaError_t fault_ = cudaSuccess;
  Meeting barrier_;
  std::array<Warp, kMaxBlockThreads / kWarpThreads> warps_;
};

}  // namespace

cudaError_t RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread,
                    const Machine& machine, AddressSpace& memory, int device) {
  Grid grid(config.blockDim.x, thread, machine, memory, device);
  current = &grid;
  const cudaError_t fault = grid.Run(config.gridDim.x);
  current = nullptr;
  return fault;
}

void* Access(const void* address, size_t bytes) { return current->Access(address, bytes); }

void Barrier() { current->Barrier(); }

uint32_t ShuffleXor(unsigned mask, uint32_t value, int distance) {
  return current->ShuffleXor(mask, value, distance);
}

}  // namespace sparch::simulator
