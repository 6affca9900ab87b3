// Warp and block reductions for CUDA kernels: sum, mean and variance, and RMS.
//
// This header stands alone: it needs C++17, and neither torch nor libwarpnorm. T is float or
// double. The order of every addition is fixed by the block's shape, so results are reproducible,
// and every thread that takes part gets the same bits.
//
// warp_*  reduce over each aligned run of `lanes` lanes, a power of two up to 32. All 32 lanes of
//         the warp must make the call.
// block_* reduce over threadIdx.x, separately for each threadIdx.y, so one block can serve several
//         rows. blockDim.x is a power of two up to 32 or a multiple of 32, blockDim.z is 1, and the
//         block is whole warps. All its threads must make the call. `scratch` is shared memory for
//         kReduceScratch values, owned by the caller and free again on return.
//
// A LayerNorm, with a block to a row:
//
//   __shared__ float scratch[warpnorm::kReduceScratch];
//   const auto stats = warpnorm::block_mean_variance(width, scratch, [&](float pivot) {
//     warpnorm::Sums<float> sums;
//     for (int i = threadIdx.x; i < width; i += blockDim.x) sums.add(x[i] - pivot);
//     return sums;
//   });
//   const float rstd = rsqrtf(stats.variance + eps);
//   for (int i = threadIdx.x; i < width; i += blockDim.x) y[i] = stats.center(x[i]) * rstd;
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

#include "detail/moments.h"

namespace warpnorm {

// Two values for each of a block's 32 warps.
inline constexpr int kReduceScratch = 64;

// One thread's sum of values and of their squares.
template <typename T>
struct Sums {
  T values = 0;
  T squares = 0;

  __device__ __forceinline__ void add(T value) {
    values += value;
    squares = fma(value, value, squares);
  }
};

// The mean comes in two parts, which resolve a deviation of 1 at a mean of 1e6 even in float.
template <typename T>
struct MeanVariance {
  T pivot = 0;
  T correction = 0;
  T variance = 0;  // Biased. NaN if the squares overflowed.

  __device__ __forceinline__ T mean() const { return pivot + correction; }
  // value - mean(), without rounding the mean.
  __device__ __forceinline__ T center(T value) const { return (value - pivot) - correction; }
};

namespace detail {

inline constexpr unsigned kAllLanes = 0xffffffffu;

// Each scope replaces N values by their sums, and votes among all the threads that must stay in
// step for the next sum.
struct WarpScope {
  int lanes;

  template <typename T, int N>
  __device__ __forceinline__ void sum(T (&values)[N]) const {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
      if (distance >= lanes) continue;
#pragma unroll
      for (T& value : values) value += __shfl_xor_sync(kAllLanes, value, distance);
    }
  }
  __device__ __forceinline__ bool any(bool vote) const { return __any_sync(kAllLanes, vote); }
};

template <typename T>
struct BlockScope {
  T* scratch;

  template <int N>
  __device__ __forceinline__ void sum(T (&values)[N]) const {
    sum_leaving_scratch_busy(values);
    if (blockDim.x > 32) __syncthreads();  // Every thread has read the totals.
  }

  // Other threads may read the scratch until the block's next barrier.
  template <int N>
  __device__ __forceinline__ void sum_leaving_scratch_busy(T (&values)[N]) const {
    static_assert(32 * N <= kReduceScratch);
    __syncwarp();  // Or the compiler adds a copy of each shuffle for a diverged warp.
    if (blockDim.x <= 32) return WarpScope{static_cast<int>(blockDim.x)}.sum(values);

    const unsigned warps = blockDim.x / 32, lane = threadIdx.x % 32;
    T* const totals = scratch + threadIdx.y * warps;
    WarpScope{32}.sum(values);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (lane == 0) totals[32 * i + threadIdx.x / 32] = values[i];
    }
    __syncthreads();  // Every warp's total is in.
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = lane < warps ? totals[32 * i + lane] : 0;
    WarpScope{32}.sum(values);
  }

  // The threads of one sum have the same bits, so one of its warps can speak for all.
  __device__ __forceinline__ bool any(bool vote) const {
    const bool by_warp = blockDim.x <= 32 || blockDim.y == 1;
    return by_warp ? __any_sync(kAllLanes, vote) : __syncthreads_or(vote);
  }
};

// What turns a sum of `count` values into their mean.
template <typename T>
__device__ __forceinline__ T inverse_of(int64_t count) {
  return 1 / static_cast<T>(count);
}

template <typename T>
__device__ __forceinline__ T inverse_root(T variance, T eps) {
  return rsqrt(variance_plus_eps<T>(variance, eps));
}

// In as many passes as moments.h asks for.
template <typename T, typename Scope, typename SumsAbout>
__device__ __forceinline__ MeanVariance<T> mean_variance(Scope scope, T inverse_count,
                                                         SumsAbout&& sums_about) {
  T pivot = 0;
#pragma unroll 1
  for (int pass = 1;; ++pass) {
    const Sums<T> own = sums_about(pivot);
    T totals[] = {own.values, own.squares};
    scope.sum(totals);
    const auto moments = Moments<T>::from_means(nan_if_infinite(totals[0] * inverse_count),
                                                totals[1] * inverse_count);
    if (pass == kMaxPasses || !scope.any(moments.cancelled())) {
      return {pivot, moments.correction, moments.variance};
    }
    // A row that repeats only to keep its neighbours company gets the same bits again.
    if (moments.cancelled()) pivot += moments.correction;
  }
}

template <typename T, typename Scope>
__device__ __forceinline__ T sum(Scope scope, T value) {
  T values[] = {value};
  scope.sum(values);
  return values[0];
}

// Callers may test for the infinity that zeros give with no eps.
template <typename T, typename Scope>
__device__ __forceinline__ T inverse_rms_or_infinity(Scope scope, T squares, int64_t count, T eps) {
  const T mean_square = nan_if_infinite(sum(scope, squares) * inverse_of<T>(count));
  return mean_square + eps == 0 ? static_cast<T>(INFINITY) : inverse_root(mean_square, eps);
}

}  // namespace detail

// ---- Sum ----

template <typename T>
__device__ __forceinline__ T warp_sum(T value, int lanes = 32) {
  return detail::sum(detail::WarpScope{lanes}, value);
}

template <typename T>
__device__ __forceinline__ T block_sum(T value, T* scratch) {
  return detail::sum(detail::BlockScope<T>{scratch}, value);
}

// Replaces two values by their sums, for the barriers of one.
template <typename T>
__device__ __forceinline__ void block_sum(T (&values)[2], T* scratch) {
  detail::BlockScope<T>{scratch}.sum(values);
}

// ---- Mean and variance of `count` values in all ----
//
// sums_about(pivot) returns the Sums<T> of x - pivot over the values x that this thread holds, if
// any. It is called once, or a few times if the mean is large beside the deviation. Constant data
// gives a variance and centred values of exactly zero.

template <typename T = float, typename SumsAbout>
__device__ __forceinline__ MeanVariance<T> warp_mean_variance(int64_t count, SumsAbout sums_about,
                                                              int lanes = 32) {
  return detail::mean_variance<T>(detail::WarpScope{lanes}, detail::inverse_of<T>(count),
                                  sums_about);
}

template <typename T, typename SumsAbout>
__device__ __forceinline__ MeanVariance<T> block_mean_variance(int64_t count, T* scratch,
                                                               SumsAbout sums_about) {
  return detail::mean_variance<T>(detail::BlockScope<T>{scratch}, detail::inverse_of<T>(count),
                                  sums_about);
}

// ---- 1 / sqrt(mean(x^2) + eps) of `count` values in all ----
//
// `squares` is this thread's sum of x^2. The result is NaN if the total overflows, or if its
// mean plus eps is subnormal. It is infinite if that is zero.

template <typename T>
__device__ __forceinline__ T warp_inverse_rms(T squares, int64_t count, T eps, int lanes = 32) {
  return detail::inverse_rms_or_infinity(detail::WarpScope{lanes}, squares, count, eps);
}

template <typename T>
__device__ __forceinline__ T block_inverse_rms(T squares, int64_t count, T eps, T* scratch) {
  return detail::inverse_rms_or_infinity(detail::BlockScope<T>{scratch}, squares, count, eps);
}

}  // namespace warpnorm
