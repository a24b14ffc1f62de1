// Takes libFuzzer's place: runs a fuzz target once on each file that is named.
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <vector>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

int main(int argc, char** argv) {
  for (int i = 1; i < argc; ++i) {
    std::error_code error;
    const uintmax_t size = std::filesystem::file_size(argv[i], error);
    // The buffer has no spare capacity, so AddressSanitizer sees any read past its end.
    std::vector<char> input(error ? 0 : size);
    if (!std::ifstream(argv[i], std::ios::binary).read(input.data(), std::ssize(input))) {
      std::cerr << "cannot read " << argv[i] << '\n';
      return 1;
    }
    LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(input.data()), input.size());
    std::cout << argv[i] << '\n';
  }
}
