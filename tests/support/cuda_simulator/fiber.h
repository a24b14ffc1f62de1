#pragma once

#include <boost/context/fiber.hpp>
#include <functional>

namespace sparch::simulator {

// A function that runs on its own stack, and only while someone is resuming it. It is never
// destroyed, because that would have to unwind it.
class Fiber {
 public:
  // `body` never returns.
  explicit Fiber(std::function<void()> body);
  ~Fiber() = delete;

  // Runs the fiber until it yields.
  void Resume();
  // From inside the fiber.
  void Yield();

 private:
  struct Stack {
    const void* bottom = nullptr;
    size_t size = 0;
  };

  std::function<void()> body_;
  boost::context::fiber self_;
  boost::context::fiber caller_;
  Stack own_stack_;
  Stack caller_stack_;
};

}  // namespace sparch::simulator
