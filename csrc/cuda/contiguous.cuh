// How the channel kernels cover [samples][channels][positions].
#pragma once

#include "cuda/channels.cuh"

namespace warpnorm::cuda {

// A team's slice of a series. A team past the last series has an empty one.
struct ContiguousSlice {
  int64_t index;  // Of its partial result.
  int64_t series;
  int64_t begin;  // In packs.
  int length;

  WARPNORM_DEVICE ContiguousSlice(const ChannelPlan& plan, int64_t block) {
    index = block * blockDim.y + threadIdx.y;
    series = plan.slices == 1 ? index : index / plan.slices;
    const int64_t slice = index - series * plan.slices;
    begin = slice * plan.slice_length;
    length = series < plan.series ? slice_length(plan, slice) : 0;
  }
};

// A thread's packs in such a slice. Steps carry from run to run, which saves a division each.
template <int PackSize>
class ContiguousWalk {
 public:
  WARPNORM_DEVICE ContiguousWalk(const ChannelPlan& plan, const ContiguousSlice& slice)
      : plan_(plan), left_(slice.length - static_cast<int>(threadIdx.x)) {
    const int64_t first = slice.begin + threadIdx.x;
    run_ = first / plan.run_packs;
    pack_ = first - run_ * plan.run_packs;
    run_start_ = slice.series * plan.series_stride + run_ * plan.run_stride;
  }

  WARPNORM_DEVICE bool more() const { return left_ > 0; }
  WARPNORM_DEVICE int64_t run() const { return run_; }
  WARPNORM_DEVICE int64_t offset() const { return run_start_ + pack_ * PackSize; }
  WARPNORM_DEVICE void next() {
    left_ -= blockDim.x;
    pack_ += plan_.step_packs;
    const bool carry = pack_ >= plan_.run_packs;
    if (carry) pack_ -= plan_.run_packs;
    const int runs = plan_.step_runs + carry;
    run_ += runs;
    run_start_ += runs * plan_.run_stride;
  }

 private:
  const ChannelPlan& plan_;
  int left_;
  // With run_start_ kept apart, run_ takes no registers where run() goes unused.
  int64_t run_, run_start_, pack_;
};

}  // namespace warpnorm::cuda
