#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

namespace sparch::test {

class TempDir {
 public:
  TempDir() : path_(std::filesystem::temp_directory_path() / "sparch-test-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) std::abort();
  }
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

inline void Overwrite(const std::string& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

}  // namespace sparch::test
