#pragma once

#include <unistd.h>

#include <utility>

namespace sparch {

// Owns a file descriptor. A negative number, as a failed system call returns, means none.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.Release()) {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor() {
    if (valid()) close(number_);
  }

  bool valid() const { return number_ >= 0; }
  int get() const { return number_; }
  // Returns the descriptor, which the caller must then close.
  int Release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

}  // namespace sparch
