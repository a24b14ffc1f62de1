add_subdirectory(score)

sparch_library(sparch_workload SOURCES model/workload.cc PUBLIC sparse_arch)

# Free of gRPC, so that tests under ThreadSanitizer can use it.
sparch_library(sparch_model_tools
  SOURCES
    model/import.cc
    model/model_copy.cc
    model/plan.cc
    model/plan_report.cc
    model/publish_folder.cc
    model/quantize.cc
    model/rows.cc
    model/snapshot.cc
    model/synth.cc
    model/update.cc
    model/verify.cc
  PUBLIC sparch_workload
  PRIVATE absl::str_format nlohmann_json::nlohmann_json simdjson::simdjson sparch_reference)

sparch_library(sparch_commands
  SOURCES
    cli/admin.cc
    bench/bench.cc
    bench/bench_requests.cc
    cli/inspect.cc
    cli/json_request.cc
    cli/json_syntax.cc
    bench/load_run.cc
    cli/predict.cc
    cli/reply_text.cc
    cli/score.cc
  PUBLIC sparch_client sparch_model_tools sparch_score
  PRIVATE absl::str_format nlohmann_json::nlohmann_json simdjson::simdjson sparch_reference)

add_executable(sparch cli/main.cc)
target_link_libraries(sparch PRIVATE sparch_commands CLI11::CLI11)
