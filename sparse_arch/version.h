#pragma once

#include <string>

namespace sparch {

// The release, and what this build can run on: "sparch 0.1.0 (CPU kernels: AVX2; no CUDA; ...)".
// `more` is the program's own part of that.
std::string Version(const std::string& more = "");

// "0.1.0".
std::string VersionNumber();

}  // namespace sparch
