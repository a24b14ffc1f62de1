sparch_library(sparch_workload SOURCES workload.cc PUBLIC sparse_arch)

sparch_library(sparch_commands
  SOURCES
    admin.cc
    bench.cc
    bench_requests.cc
    import.cc
    inspect.cc
    json_request.cc
    json_syntax.cc
    load_run.cc
    model_copy.cc
    plan.cc
    plan_report.cc
    predict.cc
    publish_folder.cc
    quantize.cc
    reply_text.cc
    rows.cc
    score.cc
    snapshot.cc
    synth.cc
    update.cc
    verify.cc
  PUBLIC sparch_client sparch_score sparch_workload
  PRIVATE absl::str_format nlohmann_json::nlohmann_json simdjson::simdjson sparch_reference)

add_executable(sparch main.cc)
target_link_libraries(sparch PRIVATE sparch_commands CLI11::CLI11)
