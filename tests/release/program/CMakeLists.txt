# A project that was written against release 0.1.0. It is frozen: if it breaks, mend sparch.
cmake_minimum_required(VERSION 3.25)
project(released LANGUAGES C CXX)

find_package(sparch 0.1 REQUIRED)

add_executable(program program.cc)
target_link_libraries(program PRIVATE sparch::engine sparch::client sparch::gpu)
if(SANITIZE)
  target_compile_options(program PRIVATE -fsanitize=${SANITIZE})
  target_link_options(program PRIVATE -fsanitize=${SANITIZE})
endif()

# The test writes one source for each released header, which includes nothing else of sparch's.
file(GLOB sources "${PROJECT_BINARY_DIR}/alone/*.cc")
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_library(${name} OBJECT EXCLUDE_FROM_ALL "${source}")
  if(name MATCHES "^(client|base)_")
    target_link_libraries(${name} PRIVATE sparch::client)
  else()
    target_link_libraries(${name} PRIVATE sparch::engine)
  endif()
endforeach()
