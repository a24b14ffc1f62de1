add_subdirectory(score)

sparch_library(sparch_workload SOURCES model/workload.cc PUBLIC sparse_arch)

sparch_library(sparch_commands
  SOURCES
    cli/admin.cc
    bench/bench.cc
    bench/bench_requests.cc
    model/import.cc
    cli/inspect.cc
    cli/json_request.cc
    cli/json_syntax.cc
    bench/load_run.cc
    model/model_copy.cc
    model/plan.cc
    model/plan_report.cc
    cli/predict.cc
    model/publish_folder.cc
    model/quantize.cc
    cli/reply_text.cc
    model/rows.cc
    cli/score.cc
    model/snapshot.cc
    model/synth.cc
    model/update.cc
    model/verify.cc
  PUBLIC sparch_client sparch_score sparch_workload
  PRIVATE absl::str_format nlohmann_json::nlohmann_json simdjson::simdjson sparch_reference)

add_executable(sparch cli/main.cc)
target_link_libraries(sparch PRIVATE sparch_commands CLI11::CLI11)
