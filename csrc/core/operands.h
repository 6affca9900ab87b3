// How kernels see memory: pointers with a type and strides, never tensors.
#pragma once

#include <cstdint>

// Shared functions are always inlined. An outlined copy could be compiled with one instruction
// set's flags and then picked by the linker for all the others.
#ifdef __CUDACC__
#define WARPNORM_INLINE __host__ __device__ __forceinline__
#else
#define WARPNORM_INLINE inline __attribute__((always_inline))
#endif

namespace warpnorm {

// Within one call, either every operand is Float64, or each is Float32 or one and the same half
// type. The accumulator type is double in the first case and float in the second.
enum class DType : uint8_t { Float32, BFloat16, Float16, Float64 };

WARPNORM_INLINE constexpr int64_t size_of(DType dtype) {
  return dtype == DType::Float64 ? 8 : dtype == DType::Float32 ? 4 : 2;
}

WARPNORM_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The types that the operands of one call use.
struct Types {
  DType narrowest = DType::Float32;  // The half type in play, if there is one.
  bool mixed = false;                // Whether any full-size operand has another type.
};

// Contiguous elements, aligned to one element only. An absent operand has no data.
struct Array {
  void* data = nullptr;
  DType dtype = DType::Float32;
};

// Rows of contiguous elements, aligned to one element only. The row index spans up to three
// strided dimensions, innermost first, which covers transposed heads of a packed projection.
// Inputs may have strides of zero. An absent operand has no data.
struct Rows {
  void* data = nullptr;
  DType dtype = DType::Float32;
  int64_t strides[3] = {};  // In elements.
  int64_t sizes[2] = {};    // Of the two inner dimensions; zero when strides[0] says it all.

  WARPNORM_INLINE int64_t offset(int64_t row) const {
    if (sizes[0] == 0) return row * strides[0];
    const int64_t outer = row / sizes[0];
    return (row - outer * sizes[0]) * strides[0] + outer % sizes[1] * strides[1] +
           outer / sizes[1] * strides[2];
  }
};

}  // namespace warpnorm
