# The kernels and their tests alone, for scripts/check-arm. Nothing else differs by processor.
cmake_minimum_required(VERSION 3.25)
project(sparch_kernels LANGUAGES CXX)
cmake_path(SET PROJECT_SOURCE_DIR NORMALIZE "${CMAKE_CURRENT_SOURCE_DIR}/../..")

include("${PROJECT_SOURCE_DIR}/cmake/Compiler.cmake")
find_package(GTest REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(hwy REQUIRED IMPORTED_TARGET libhwy)
add_subdirectory("${PROJECT_SOURCE_DIR}/kernels" kernels)

add_executable(kernels_test ../kernels/cpu_test.cc ../support/tables.cc)
target_link_libraries(kernels_test PRIVATE sparch_kernels sparch_reference GTest::gtest_main)
