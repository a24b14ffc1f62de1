sparch_library(sparch_base
  SOURCES file.cc resources.cc text.cc tune_malloc.cc
  PUBLIC absl::status absl::statusor absl::strings Threads::Threads)
