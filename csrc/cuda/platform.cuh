// CUDA's runtime and intrinsics, and the kernels' access to memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>

#define WARPNORM_DEVICE __device__ __forceinline__

namespace warpnorm::cuda {

// The same source takes a few more registers before sm_90, and from sm_100 on, where no instruction
// can take an operand straight from the kernel's arguments.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 900
inline constexpr bool kNeedsMoreRegisters = true;
#else
inline constexpr bool kNeedsMoreRegisters = false;
#endif

// One access to global memory, at an address aligned for T. The compiler loses track of the address
// space of optional operands, and would fall back on slower generic accesses.
template <typename T>
WARPNORM_DEVICE T load(const T* address) {
  __builtin_assume(__isGlobal(address));
  return *address;
}

// The compiler may split the store of a struct, even of a uint4. Written as PTX it stays whole, and
// has no C++ type that a later load could be assumed not to alias.
template <typename T>
WARPNORM_DEVICE void store(T* address, T value) {
  __builtin_assume(__isGlobal(address));
  if constexpr (sizeof(T) == alignof(T) && sizeof(T) >= 8) {
    const size_t global = __cvta_generic_to_global(address);
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &value, sizeof words);
    if constexpr (sizeof(T) == 8) {
      asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(global), "r"(words[0]), "r"(words[1])
                   : "memory");
    } else {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words[0]),
                   "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
    }
  } else {
    *address = value;
  }
}

// The same bits, which the compiler takes for new ones. What follows from them is computed again,
// rather than kept in registers.
WARPNORM_DEVICE uint32_t afresh(uint32_t word) {
  asm volatile("" : "+r"(word));
  return word;
}

// The hardware's 2^x and 1 / x, good to 2 ulp and 1 ulp. Not even 1 / 1 is sure to be exact. They
// take a subnormal operand or result as zero, which makes each one instruction.
WARPNORM_DEVICE float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

WARPNORM_DEVICE float approximate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Written as PTX the test costs one instruction. The compiler's choice of two results takes more.
WARPNORM_DEVICE float reciprocal_unless_one(float x) {
  asm("{ .reg .pred p; setp.neu.f32 p, %0, 0f3F800000; @p rcp.approx.ftz.f32 %0, %0; }" : "+f"(x));
  return x;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
inline constexpr bool kConvertsToFloat8 = true;
#else
inline constexpr bool kConvertsToFloat8 = false;
#endif

// The nearest e4m3 bytes to two values. Only where kConvertsToFloat8.
WARPNORM_DEVICE uint16_t float8_pair(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// The block's Launch::shared_bytes, from `offset` bytes on.
template <typename T>
WARPNORM_DEVICE T* shared_memory(int offset = 0) {
  extern __shared__ __align__(16) unsigned char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared + offset);
}

}  // namespace warpnorm::cuda
