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

// The full-size operands at one step of a walk. Kernels are compiled with and without a residual,
// so that it is read ahead like the others and costs nothing where it is absent.
template <typename F, bool Backward, bool WithResidual>
struct ChannelPacks {
  typename F::Raw input, residual, grad_output;

  template <typename Walk>
  static WARPNORM_DEVICE auto stream(const ChannelArguments& args, const Walk& walk) {
    // With a residual fewer steps fill the same registers, and keep as many bytes in flight.
    constexpr int kDepth = WithResidual ? kTilePacks - (Backward ? 1 : 2) : kTilePacks;
    return stream_of<kDepth>(walk, [&args](const Walk& at) {
      ChannelPacks packs{F::read(args.reads[kInput], at.offset())};
      if (WithResidual) packs.residual = F::read(args.reads[Shortcut::slot], at.offset());
      if (Backward) packs.grad_output = F::read(args.reads[kGradOutput], at.offset());
      return packs;
    });
  }
};

// Calls run.operator()<F, WithResidual>().
template <typename Run>
void visit_variant(const ChannelArguments& args, const ChannelPlan& plan, Run run) {
  visit_format(plan.packing, [&]<typename F>(F) {
    if (args.reads[Shortcut::slot].data) return run.template operator()<F, true>();
    run.template operator()<F, false>();
  });
}

// The `at` of core/step.h, for one pack.
template <typename F, bool WithResidual, bool Writes = false>
struct PackAt {
  using Math = typename F::Math;

  const ChannelArguments& args;
  int64_t offset;
  const typename F::Raw& residual;

  WARPNORM_DEVICE bool has(Shortcut) const { return WithResidual; }
  WARPNORM_DEVICE typename F::Values read(Shortcut) const {
    return F::widen(residual, args.reads[Shortcut::slot].dtype);
  }
  WARPNORM_DEVICE void gradient(Shortcut, const typename F::Values& grad) const {
    const Array& gradient = args.writes[Shortcut::slot];
    if (Writes && gradient.data) write_values<F>(gradient, offset, grad);
  }
};

// A channel's weight and bias. Make this before reading the statistics, to wait once for all.
template <typename Acc>
class ChannelParameters {
 public:
  WARPNORM_DEVICE ChannelParameters(const ChannelArguments& args, int64_t channel)
      : args_(args),
        weight_(args.reads[Weight::slot], channel),
        bias_(args.reads[Bias::slot], channel) {}

  WARPNORM_DEVICE Acc weight() const { return weight_.value_or(1, args_.reads[Weight::slot]); }
  WARPNORM_DEVICE ChannelMap<Acc> map(const GroupStats<Acc>& stats) const {
    return ChannelMap<Acc>::of(stats, weight(), bias_.value_or(0, args_.reads[Bias::slot]));
  }

 private:
  const ChannelArguments& args_;
  PendingScalar<Acc> weight_, bias_;
};

template <typename Acc>
WARPNORM_DEVICE GroupStats<Acc>* stats_of(const ChannelArguments& args, int64_t group) {
  return static_cast<GroupStats<Acc>*>(args.stats) + group;
}

// A second pass over the data runs backwards, to start with what is still in the L2 cache.
WARPNORM_DEVICE int64_t reversed(const ChannelPlan& plan, int64_t block) {
  return plan.launch.blocks - 1 - block;
}

}  // namespace warpnorm::cuda
