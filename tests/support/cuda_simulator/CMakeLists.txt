find_package(Boost CONFIG REQUIRED COMPONENTS context)

sparch_library(sparch_cuda_simulator
  SOURCES fiber.cc grid.cc kernel.cc memory.cc runtime.cc
  PUBLIC Threads::Threads
  PRIVATE Boost::context absl::config)
target_include_directories(sparch_cuda_simulator PUBLIC include)
target_compile_options(sparch_cuda_simulator PRIVATE -O2 -Wno-unknown-pragmas)

# In place of sparch_gpu.
add_library(sparch_simulated_gpu OBJECT)
target_link_libraries(sparch_simulated_gpu
  PUBLIC sparse_arch sparch_cuda_simulator
  PRIVATE sparch_gpu_sources)
target_compile_options(sparch_simulated_gpu PRIVATE -O1)

add_executable(sparch-server-simulated)
target_link_libraries(sparch-server-simulated PRIVATE sparch_server_main sparch_simulated_gpu)
