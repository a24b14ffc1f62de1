#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>

namespace sparch::test {

// Gives the same numbers for a seed with every standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  uint64_t Bits() { return engine_(); }
  // The range includes both ends.
  int Int(int low, int high) {
    return low + static_cast<int>(Bits() % static_cast<uint64_t>(high - low + 1));
  }
  bool OneIn(int n) { return Int(1, n) == 1; }
  float Float(float low, float high) {
    return low + (high - low) * static_cast<float>(Bits() >> 40) * 0x1p-24F;
  }

  template <typename List>
  auto Pick(const List& list) {
    return std::data(list)[Bits() % std::size(list)];
  }
  template <typename T>
  T Pick(std::initializer_list<T> list) {
    return Pick<std::initializer_list<T>>(list);
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace sparch::test
