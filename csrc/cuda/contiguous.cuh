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
    series = plan.slices.divide(index);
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
      : step_(plan.step), left_(slice.length - static_cast<int>(threadIdx.x)) {
    const int64_t first = slice.begin + threadIdx.x;
    run_ = plan.run_packs.divide(first);
    const int64_t pack = first - run_ * plan.run_packs;
    room_ = at_most(plan.run_packs - pack, kLongRun);
    offset_ = slice.series * plan.series_stride + run_ * plan.run_stride + pack * PackSize;
  }

  WARPNORM_DEVICE bool more() const { return left_ > 0; }
  WARPNORM_DEVICE int64_t run() const { return run_; }
  WARPNORM_DEVICE int64_t offset() const { return offset_; }
  WARPNORM_DEVICE void next() {
    left_ -= blockDim.x;
    room_ -= step_.packs;
    offset_ += step_.offset;
    run_ += step_.runs;
    if (room_ > 0) return;
    room_ += step_.run_packs;
    offset_ += step_.gap;
    ++run_;
  }

 private:
  ContiguousStep step_;  // A pointer to the plan can make the compiler move it all to local memory.
  int left_;             // Packs to the end of the slice,
  int room_;             // and of the run.
  int64_t run_, offset_;
};

}  // namespace warpnorm::cuda
