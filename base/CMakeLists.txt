sparch_library(sparch_base
  SOURCES context.cc errors.cc file.cc resources.cc status.cc text.cc tune_malloc.cc
  PUBLIC absl::status absl::statusor absl::strings Threads::Threads)
