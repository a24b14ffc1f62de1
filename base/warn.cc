#include "base/warn.h"

#include <atomic>
#include <cstdio>

namespace sparch {
namespace {

void PrintWarning(std::string_view message) {
  std::fprintf(stderr, "sparch: warning: %.*s\n", static_cast<int>(message.size()), message.data());
}

std::atomic<void (*)(std::string_view)> warning_handler = PrintWarning;

}  // namespace

void Warn(std::string_view message) { warning_handler.load()(message); }

void SetWarningHandler(void (*handler)(std::string_view message)) { warning_handler = handler; }

}  // namespace sparch
