// CUDA's runtime and intrinsics, and the kernels' access to memory.
// The tests' host runner puts its own version of this one header first on the include path.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#define WARPNORM_DEVICE __device__ __forceinline__

namespace warpnorm::cuda {

// One access to global memory, at an address aligned for T. The compiler loses track of the address
// space of optional operands, and would fall back on slower generic accesses.
template <typename T>
WARPNORM_DEVICE T load(const T* address) {
  __builtin_assume(__isGlobal(address));
  return *address;
}

template <typename T>
WARPNORM_DEVICE void store(T* address, T value) {
  __builtin_assume(__isGlobal(address));
  if constexpr (sizeof(T) == alignof(T) && sizeof(T) >= 8) {
    // The compiler may split the store of a struct, even of a uint4, but not of one integer.
    std::conditional_t<sizeof(T) == 8, uint64_t, unsigned __int128> bits;
    memcpy(&bits, &value, sizeof bits);
    *reinterpret_cast<decltype(bits)*>(address) = bits;
  } else {
    *address = value;
  }
}

// The block's Launch::shared_bytes, from `offset` bytes on.
template <typename T>
WARPNORM_DEVICE T* shared_memory(int offset = 0) {
  extern __shared__ __align__(16) unsigned char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared + offset);
}

}  // namespace warpnorm::cuda
