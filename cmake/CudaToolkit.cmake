# find_package(CUDAToolkit), for its targets. Debian 12's CMake fails there with a toolkit that has no
# nvToolsExt, such as CUDA 13, unless the project asks for a CMake older than 3.25.
function(sparch_find_cuda_toolkit)
  set(CMAKE_MINIMUM_REQUIRED_VERSION 3.24)
  find_package(CUDAToolkit ${ARGN})
endfunction()
