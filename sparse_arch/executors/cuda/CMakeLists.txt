# The sources of the backend, which tests also compile for a simulated machine.
add_library(sparch_gpu_sources INTERFACE)
target_sources(sparch_gpu_sources INTERFACE
  cuda_executor.cc launch_queue.cc packer.cc row_writer.cc runtime.cc slot.cc uploader.cc)

# Defines OpenGpu. It is an object library, which each program links itself, so that the server's
# libraries need not be built twice.
add_library(sparch_gpu OBJECT)
target_link_libraries(sparch_gpu PUBLIC sparse_arch)
if(SPARCH_HAS_CUDA)
  target_link_libraries(sparch_gpu PUBLIC sparch_cuda_kernel PRIVATE $<BUILD_INTERFACE:sparch_gpu_sources>)
  # Used by nothing here, but built so that every tree compiles and lints it.
  add_library(sparch_gpu_absent OBJECT absent.cc)
  target_link_libraries(sparch_gpu_absent PRIVATE sparse_arch)
else()
  target_sources(sparch_gpu PRIVATE absent.cc)
endif()
