// The reductions of reduce.cuh, for a kernel that gives them the start of its shared memory.
#pragma once

#include "cuda/plan.h"
#include "cuda/platform.cuh"
#include "warpnorm/reduce.cuh"

namespace warpnorm::cuda {

// Sums over threadIdx.x, with one barrier where block_sum has two. A kernel that sums again and
// again takes turns in the two halves of the scratch: no thread can return to one half before all
// have reached the other's barrier.
template <typename T>
class Team {
  static_assert(2 * kReduceScratch * sizeof(T) <= kScratchBytes);

 public:
  explicit WARPNORM_DEVICE Team(int half = 0)
      : block_{shared_memory<T>() + half * kReduceScratch} {}

  template <int N>
  WARPNORM_DEVICE void sum(T (&values)[N]) const {
    block_.sum_leaving_scratch_busy(values);
  }

  // Whether any team asks to repeat its sum. If so, the scratch is free for it.
  WARPNORM_DEVICE bool any(bool vote) const {
    if (!block_.any(vote)) return false;
    if (blockDim.x > kWarp) __syncthreads();
    return true;
  }

 private:
  detail::BlockScope<T> block_;
};

// The largest value over threadIdx.x. It has a part of the scratch to itself, for one call a
// kernel.
template <typename T>
WARPNORM_DEVICE T team_max(T value) {
  for (unsigned distance = min(blockDim.x, kWarp) / 2; distance > 0; distance /= 2) {
    value = max(value, __shfl_xor_sync(detail::kAllLanes, value, distance));
  }
  if (blockDim.x <= kWarp) return value;
  const unsigned warps = blockDim.x / kWarp;
  T* peaks = shared_memory<T>(kScratchBytes / 2) + threadIdx.y * warps;
  if (threadIdx.x % kWarp == 0) peaks[threadIdx.x / kWarp] = value;
  __syncthreads();
  for (unsigned warp = 0; warp < warps; ++warp) value = max(value, peaks[warp]);
  return value;
}

}  // namespace warpnorm::cuda
