#pragma once

#include <cstdint>
#include <functional>

namespace sparch::cpu {

// The kernel reads and writes about this many bytes between chances to stop.
inline constexpr uint64_t kPieceBytes = uint64_t{8} << 20;

// Asks whether to go on, once for each piece of work.
class Pacer {
 public:
  // An empty `keep_going` never stops the work. It must outlive the pacer.
  explicit Pacer(const std::function<bool()>& keep_going) : keep_going_(keep_going) {}

  // Call it before working on `bytes`. Once it returns false, the work must stop.
  bool Allow(uint64_t bytes) {
    bytes_ += bytes;
    if (bytes_ <= kPieceBytes) return true;
    bytes_ = bytes;
    return !keep_going_ || keep_going_();
  }

 private:
  const std::function<bool()>& keep_going_;
  uint64_t bytes_ = 0;
};

}  // namespace sparch::cpu
