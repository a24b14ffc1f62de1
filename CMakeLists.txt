cmake_minimum_required(VERSION 3.25)
project(sparch VERSION 0.1.0 LANGUAGES CXX)

option(SPARCH_TESTS "Build the tests and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(SPARCH_WERROR "Treat warnings as errors" OFF)
option(SPARCH_CUDA "Build the GPU backend if a CUDA toolkit is found" ON)
set(SPARCH_SANITIZE "" CACHE STRING "Sanitizers to build with, as -fsanitize takes them")

include(cmake/Compiler.cmake)
include(cmake/Cuda.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Optional.cmake)

# Each folder may use only those before it.
add_subdirectory(base)
add_subdirectory(proto)
add_subdirectory(kernels)
add_subdirectory(sparse_arch)
add_subdirectory(client)
add_subdirectory(server)

if(SPARCH_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()
