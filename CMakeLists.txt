cmake_minimum_required(VERSION 3.25)
project(sparch VERSION 0.1.0 DESCRIPTION "Serves the sparse half of ranking models" LANGUAGES CXX)

option(SPARCH_PROGRAMS "Build and install the two programs, not only the libraries" ${PROJECT_IS_TOP_LEVEL})
option(SPARCH_TESTS "Build the tests and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(SPARCH_WERROR "Treat warnings as errors" OFF)
option(SPARCH_CUDA "Build the GPU backend if a CUDA toolkit is found" ON)
set(SPARCH_LINKER "" CACHE STRING "A linker to use if it is installed, as -fuse-ld takes it")
set(SPARCH_SANITIZE "" CACHE STRING "Sanitizers to build with, as -fsanitize takes them")

include(cmake/Compiler.cmake)
include(cmake/Cuda.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Optional.cmake)
include(cmake/BuildTime.cmake)
sparch_precompile(sparch_pch)

# Each folder may use only those before it.
add_subdirectory(base)
add_subdirectory(proto)
add_subdirectory(kernels)
add_subdirectory(sparse_arch)
add_subdirectory(client)

# Under the names that find_package gives them.
foreach(pair IN ITEMS sparse_arch:engine sparch_client:client sparch_gpu:gpu)
  string(REGEX MATCH "(.*):(.*)" pair ${pair})
  add_library(sparch::${CMAKE_MATCH_2} ALIAS ${CMAKE_MATCH_1})
  set_property(TARGET ${CMAKE_MATCH_1} PROPERTY EXPORT_NAME ${CMAKE_MATCH_2})
endforeach()
if(NOT SPARCH_PROGRAMS)
  return()
endif()

add_subdirectory(server)
add_subdirectory(tools)
include(cmake/Install.cmake)

if(SPARCH_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(SPARCH_TESTS AND NOT SPARCH_SANITIZE)
  add_subdirectory(benchmarks)
  # Its own project is built by scripts/check-install. This target gets it compiled and linted.
  add_library(sparch_examples OBJECT
    examples/embedding/call.cc examples/embedding/gpus.cc examples/embedding/pool.cc)
  target_link_libraries(sparch_examples PRIVATE sparch::client sparch::engine)
endif()
