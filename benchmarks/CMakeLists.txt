add_library(sparch_bench_bridge MODULE bridge.cc)
target_link_libraries(sparch_bench_bridge PRIVATE sparch_workload)
# PyTorch brings its own copies of some of the same libraries into the process.
target_link_options(sparch_bench_bridge PRIVATE -Wl,--exclude-libs,ALL)
