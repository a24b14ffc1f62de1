#include "tests/support/cuda_simulator/fiber.h"

#include <boost/context/protected_fixedsize_stack.hpp>

#include "absl/base/config.h"

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
#include <sanitizer/common_interface_defs.h>
#endif

namespace sparch::simulator {
namespace {

// AddressSanitizer must be told of every change of stack, or it reports errors that are not there.
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
constexpr auto kStartSwitch = __sanitizer_start_switch_fiber;
constexpr auto kFinishSwitch = __sanitizer_finish_switch_fiber;
#else
constexpr auto kStartSwitch = [](void** /*frames*/, const void* /*bottom*/, size_t /*size*/) {};
constexpr auto kFinishSwitch = [](void* /*frames*/, const void** /*bottom*/, size_t* /*size*/) {};
#endif

}  // namespace

Fiber::Fiber(std::function<void()> body) : body_(std::move(body)) {
  boost::context::protected_fixedsize_stack allocator(128 << 10);
  const boost::context::stack_context stack = allocator.allocate();
  own_stack_ = {static_cast<char*>(stack.sp) - stack.size, stack.size};
  self_ = boost::context::fiber(
      std::allocator_arg, boost::context::preallocated(stack.sp, stack.size, stack), allocator,
      [this](boost::context::fiber&& caller) {
        kFinishSwitch(nullptr, &caller_stack_.bottom, &caller_stack_.size);
        caller_ = std::move(caller);
        body_();
        return std::move(caller_);
      });
}

void Fiber::Resume() {
  void* frames = nullptr;
  kStartSwitch(&frames, own_stack_.bottom, own_stack_.size);
  self_ = std::move(self_).resume();
  kFinishSwitch(frames, nullptr, nullptr);
}

void Fiber::Yield() {
  void* frames = nullptr;
  kStartSwitch(&frames, caller_stack_.bottom, caller_stack_.size);
  caller_ = std::move(caller_).resume();
  kFinishSwitch(frames, &caller_stack_.bottom, &caller_stack_.size);
}

}  // namespace sparch::simulator
