// The real kernel, compiled for the host against this folder's stand-ins for CUDA's headers.
#include "kernels/cuda/pool.cu"  // NOLINT(bugprone-suspicious-include)
