// How kernels see memory: pointers with a type and strides, never tensors.
#pragma once

#include <cstdint>

#include "warpnorm/detail/moments.h"

namespace warpnorm {

// Within one call, either every floating operand is Float64, or each is Float32 or one and the same
// half type. The accumulator type is double in the first case and float in the second. The last
// three are for a quantised output and a random key.
enum class DType : uint8_t { Float32, BFloat16, Float16, Float64, Float8, Int8, Int64 };

WARPNORM_INLINE constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::Float64 || dtype == DType::Int64) return 8;
  return dtype == DType::Float32 ? 4 : dtype < DType::Float64 ? 2 : 1;
}

WARPNORM_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The types that the operands of one call use.
struct Types {
  DType narrowest = DType::Float32;  // The half type in play, if there is one.
  bool mixed = false;                // Whether any operand but a Column has another type.
};

// What an operand has one value for. Its gradient is summed over the elements that share a value.
enum class Extent : uint8_t {
  Element,
  Sample,  // Each column of each sample, which is a set of rows.
  Column,  // Each column, or channel.
  Key,     // One integer that seeds the call's random numbers.
  Angle,   // Each of the first columns. Rows share them by broadcasting, in any way.
};

// Contiguous elements, aligned to one element only. An absent operand has no data.
struct Array {
  void* data = nullptr;
  DType dtype = DType::Float32;
  Extent extent = Extent::Element;
};

// Rows of contiguous elements. The row index spans up to three strided dimensions, innermost first,
// which covers transposed heads of a packed projection. Inputs may have strides of zero.
struct Rows : Array {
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
