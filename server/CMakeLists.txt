# Free of gRPC, so that it can be tested under ThreadSanitizer.
sparch_library(sparch_server_core
  SOURCES device.cc listen_address.cc metrics.cc registry.cc scheduler.cc
  PUBLIC sparse_arch
  PRIVATE prometheus-cpp::core prometheus-cpp::pull)

sparch_library(sparch_server
  SOURCES native/reply_encoder.cc native/request_decoder.cc native/service.cc server.cc
  PUBLIC sparch_server_core sparch_inference_grpc spdlog::spdlog
  PRIVATE gRPC::grpc++_reflection)

add_library(sparch_server_main OBJECT main.cc)
target_link_libraries(sparch_server_main PUBLIC sparch_server PRIVATE CLI11::CLI11)

add_executable(sparch-server)
target_link_libraries(sparch-server PRIVATE sparch_server_main sparch_gpu)
