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

}  // namespace warpnorm::cuda
