// What the channel kernels of both layouts and both directions share.
#pragma once

#include "core/groups.h"
#include "core/steps.h"
#include "cuda/channel_plan.h"
#include "cuda/stream.cuh"
#include "warpnorm/reduce.cuh"

namespace warpnorm::cuda {

WARPNORM_DEVICE int at_most(int64_t value, int bound) { return value < bound ? value : bound; }

// Only a series' last slice can be short.
WARPNORM_DEVICE int slice_length(const ChannelPlan& plan, int64_t slice) {
  return at_most(plan.length - slice * plan.slice_length, plan.slice_length);
}

// Calls use(formula, walk, raw) at each step of a stream, with the formula of the activation.
template <typename Steps, typename Use>
WARPNORM_DEVICE void for_each_step(const ChannelArguments& args, Steps&& stream, Use&& use) {
  visit_formula(FusedActivations{}, args.activation, [&](auto formula) {
    stream.for_each([&](const auto& walk, const auto& raw) { use(formula, walk, raw); });
  });
}

// The `at` of core/step.h, for one pack.
template <typename F, bool Writes, bool InputAlone = false>
struct PackAt {
  using Math = typename F::Math;

  const ChannelArguments& args;
  int64_t offset;

  template <typename Operand>
  WARPNORM_DEVICE bool has(Operand) const {
    return !InputAlone && args.reads[Operand::slot].data;
  }
  template <typename Operand>
  WARPNORM_DEVICE typename F::Values read(Operand) const {
    return F::widen(F::read(args.reads[Operand::slot], offset), args.reads[Operand::slot].dtype);
  }
  template <typename Operand>
  WARPNORM_DEVICE void gradient(Operand, const typename F::Values& grad) const {
    const Array& gradient = args.writes[Operand::slot];
    if (Writes && gradient.data) write_values<F>(gradient, offset, grad);
  }
};

template <typename Acc>
WARPNORM_DEVICE ChannelMap<Acc> map_of(const ChannelArguments& args, const GroupStats<Acc>& stats,
                                       int64_t channel) {
  return ChannelMap<Acc>::of(stats, scalar_or<Acc>(1, args.reads[Weight::slot], channel),
                             scalar_or<Acc>(0, args.reads[Bias::slot], channel));
}

template <typename Acc>
WARPNORM_DEVICE GroupStats<Acc>* stats_of(const ChannelArguments& args, int64_t group) {
  return static_cast<GroupStats<Acc>*>(args.stats) + group;
}

// A second pass over the data runs backwards, to start with what is still in the L2 cache.
WARPNORM_DEVICE int64_t reversed(const ChannelPlan& plan, int64_t block) {
  return plan.launch.blocks - 1 - block;
}

}  // namespace warpnorm::cuda
