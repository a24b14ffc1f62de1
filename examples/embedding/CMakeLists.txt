cmake_minimum_required(VERSION 3.25)
project(embedding LANGUAGES C CXX)

set(SPARCH_GIT "" CACHE STRING "Where to fetch sparch from; if empty, it must be installed")
if(SPARCH_GIT)
  include(FetchContent)
  FetchContent_Declare(sparch GIT_REPOSITORY "${SPARCH_GIT}" GIT_TAG HEAD)
  FetchContent_MakeAvailable(sparch)
else()
  find_package(sparch 0.1 REQUIRED)
endif()

add_executable(pool pool.cc)
target_link_libraries(pool PRIVATE sparch::engine)

add_executable(call call.cc)
target_link_libraries(call PRIVATE sparch::client)

# Only for an installed sparch, with the CUDA toolkit if it needs one. A fetched one would have this
# project enable CUDA too.
if(sparch_gpu_FOUND)
  add_executable(gpus gpus.cc)
  target_link_libraries(gpus PRIVATE sparch::gpu)
endif()
