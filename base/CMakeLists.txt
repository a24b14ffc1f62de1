sparch_library(sparch_base
  SOURCES abstract_socket.cc context.cc encoding.cc errors.cc file.cc json.cc resources.cc status.cc
    text.cc thread_priority.cc tune_malloc.cc warn.cc
  PUBLIC absl::status absl::statusor absl::strings Threads::Threads
  PRIVATE absl::time simdjson::simdjson $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
