// What the channel kernels of both layouts and both directions share.
#pragma once

#include "cuda/activations.cuh"
#include "warpnorm/reduce.cuh"

namespace warpnorm::cuda {

WARPNORM_DEVICE int at_most(int64_t value, int bound) { return value < bound ? value : bound; }

// Only a series' last slice can be short.
WARPNORM_DEVICE int slice_length(const ChannelPlan& plan, int64_t slice) {
  return at_most(plan.length - slice * plan.slice_length, plan.slice_length);
}

// What read(offset) gives at each step of a walk, with kTilePacks reads in flight. The first are
// issued at once, so that they overlap whatever the kernel prepares before it calls for_each.
template <typename Walk, typename Read>
class Stream {
  using Raw = std::invoke_result_t<Read, int64_t>;

 public:
  WARPNORM_DEVICE Stream(const Walk& walk, const Read& read) : walk_(walk), read_(read) { fill(); }

  // Zeros, if the walk is empty.
  WARPNORM_DEVICE const Raw& first() const { return raws_[0]; }

  // Calls use(walk, raw) at each step, and pause() after each whole batch of reads.
  template <typename Use, typename Pause>
  WARPNORM_DEVICE void for_each_in_batches(Use&& use, Pause&& pause) {
    while (true) {
#pragma unroll
      for (const Raw& raw : raws_) {
        if (!walk_.more()) return;
        use(walk_, raw);
        walk_.next();
      }
      fill();
      pause();
    }
  }

  template <typename Use>
  WARPNORM_DEVICE void for_each(Use&& use) {
    for_each_in_batches(use, [] {});
  }

  // Calls use(formula, walk, raw) at each step, with the formula of a fused activation.
  template <typename Use>
  WARPNORM_DEVICE void for_each(Activation kind, Use&& use) {
    visit_formula(FusedActivations{}, kind, [&](auto formula) {
      for_each([&](const Walk& at, const Raw& raw) { use(formula, at, raw); });
    });
  }

 private:
  WARPNORM_DEVICE void fill() {
    Walk ahead = walk_;
    unrolled<kTilePacks>([&](int i) {
      if (ahead.more()) raws_[i] = read_(ahead.offset());
      ahead.next();
    });
  }

  Walk walk_;
  Read read_;
  Raw raws_[kTilePacks] = {};
};

// xhat * weight + bias, as (x - pivot) * scale + shift. Constant data has no correction, and so
// gives exactly the bias.
template <typename Acc>
struct Affine {
  Acc pivot, scale, shift;

  WARPNORM_DEVICE Acc operator()(Acc x) const { return fma(x - pivot, scale, shift); }
};

template <typename Acc>
WARPNORM_DEVICE Affine<Acc> affine_of(const ChannelNorm& args, const GroupStats<Acc>& stats,
                                      int64_t channel) {
  const Acc scale = stats.rstd * scalar_or<Acc>(1, args.weight, channel);
  return {stats.pivot, scale, fma(-stats.correction, scale, scalar_or<Acc>(0, args.bias, channel))};
}

template <typename Acc>
WARPNORM_DEVICE GroupStats<Acc>* stats_of(const ChannelNorm& args, int64_t group) {
  return static_cast<GroupStats<Acc>*>(args.stats) + group;
}

// A second pass over the data runs backwards, to start with what is still in the L2 cache.
WARPNORM_DEVICE int64_t reversed(const ChannelPlan& plan, int64_t block) {
  return plan.launch.blocks - 1 - block;
}

}  // namespace warpnorm::cuda
