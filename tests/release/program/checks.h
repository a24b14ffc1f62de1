// The checks that program.cc is written in.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>
#include <type_traits>

#define CHECK(...) ::Check(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __LINE__)

inline void Check(bool holds, const char* text, int line) {
  if (holds) return;
  std::fprintf(stderr, "program.cc:%d: %s is false\n", line, text);
  std::_Exit(1);
}

template <typename T>
constexpr bool kHasSample = std::is_arithmetic_v<T> || std::is_enum_v<T> ||
                            std::is_same_v<T, std::string> || std::is_same_v<T, std::string_view>;

// Returns a value that differs from T{}, if T is a simple type.
template <typename T>
T Sample() {
  if constexpr (!kHasSample<T>) {
    return T{};
  } else if constexpr (std::is_class_v<T>) {
    return "sample";
  } else {
    return static_cast<T>(std::is_enum_v<T> ? 1 : 7);
  }
}

template <typename T>
bool IsSample(const T& value) {
  if constexpr (kHasSample<T>) return value == Sample<T>();
  return true;
}

// FIELDS(Struct, (name, type)...) checks that the struct starts with these fields, in this order,
// and that it takes them from designated and from positional initialisers. More may follow.
#define FIELDS(Struct, ...)                                  \
  {                                                          \
    using Checked = Struct;                                  \
    const Checked named{FOR_EACH(DESIGNATED, __VA_ARGS__)};  \
    const Checked listed{FOR_EACH(POSITIONAL, __VA_ARGS__)}; \
    FOR_EACH(ARRIVED, __VA_ARGS__)                           \
  }
#define DESIGNATED(name, ...) .name = Sample<__VA_ARGS__>(),
#define POSITIONAL(name, ...) Sample<__VA_ARGS__>(),
#define ARRIVED(name, ...)                                             \
  static_assert(std::is_same_v<decltype(Checked::name), __VA_ARGS__>); \
  CHECK(IsSample(named.name) && IsSample(listed.name));

#define FOR_EACH(macro, ...) RESCAN(RESCAN(RESCAN(RESCAN(NEXT(macro, __VA_ARGS__)))))
#define NEXT(macro, field, ...) macro field __VA_OPT__(LATER PARENTHESES(macro, __VA_ARGS__))
#define LATER() NEXT
#define PARENTHESES ()
#define RESCAN(...) SCAN(SCAN(SCAN(SCAN(__VA_ARGS__))))
#define SCAN(...) __VA_ARGS__
