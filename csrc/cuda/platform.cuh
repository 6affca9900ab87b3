// CUDA's runtime and intrinsics, and the kernels' access to memory.
// The tests' host runner puts its own version of this one header first on the include path.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#define WARPNORM_DEVICE __device__ __forceinline__

namespace warpnorm::cuda {

// One access to global memory, at an address aligned for T.
template <typename T>
WARPNORM_DEVICE T load(const T* address) {
  return *address;
}

template <typename T>
WARPNORM_DEVICE void store(T* address, T value) {
  *address = value;
}

// The block's Launch::shared_bytes, from `offset` bytes on.
template <typename T>
WARPNORM_DEVICE T* shared_memory(int offset = 0) {
  extern __shared__ __align__(16) unsigned char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared + offset);
}

}  // namespace warpnorm::cuda
