// From sums to a mean and a variance. It is part of core/, and lies here because reduce.cuh needs
// it.
//
// Kernels sum d = x - pivot and d^2 in one pass, starting from a pivot of zero or any better guess.
// The variance mean(d^2) - mean(d)^2 cancels only if the pivot lies several deviations from the
// mean. Then, and only then, the pass is repeated about the mean just found. Typical data takes
// one pass, a mean of 1e6 two or three, and constant data ends on its own value exactly.
//
// V is a scalar, or a vector of them, of the accumulator type Acc.
#pragma once

#include <cfloat>
#include <cmath>

// Shared functions are always inlined. An outlined copy could be compiled with one instruction
// set's flags and then picked by the linker for all the others.
#ifdef __CUDACC__
#define WARPNORM_INLINE __host__ __device__ __forceinline__
#else
#define WARPNORM_INLINE inline __attribute__((always_inline))
#endif

namespace warpnorm::detail {

// Each repeat gains about six digits on the pivot, so this many passes always suffice.
inline constexpr int kMaxPasses = 6;

// An overflowed sum becomes NaN. Left infinite, it would normalise everything to zero.
template <typename V>
WARPNORM_INLINE V nan_if_infinite(V value) {
  return value + (value - value);
}

template <typename V>
struct Moments {
  V correction;  // mean(x - pivot)
  V variance;

  static WARPNORM_INLINE Moments from_means(V mean, V mean_square) {
    return {mean, nan_if_infinite(mean_square) - mean * mean};
  }

  // Whether to repeat the pass about pivot + correction: false for NaN, and a mask for vectors.
  WARPNORM_INLINE auto cancelled() const {
    return correction != 0 && correction * correction >= 4 * variance;
  }
};

// Below Acc's normal range the squares have lost their digits, and the result is NaN rather than a
// wrong scale.
template <typename Acc, typename V>
WARPNORM_INLINE V variance_plus_eps(V variance, V eps) {
  constexpr Acc kSmallest = static_cast<Acc>(sizeof(Acc) == sizeof(float) ? FLT_MIN : DBL_MIN);
  const V total = variance + eps;
  return total < kSmallest ? V{} + static_cast<Acc>(NAN) : total;
}

}  // namespace warpnorm::detail
