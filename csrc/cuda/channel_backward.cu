// With h = activation'(xhat * weight + bias) * grad_output and g = h * scale, where scale is
// rstd * weight, over each group:
//   grad_input = g - mean(g) - xhat * mean(g * xhat)
//   grad_weight = sum of h * xhat over a channel, and grad_bias of h.
//
// Three steps: sum h and h * xhat over each slice of each channel; total those by group and by
// channel; and apply. When one team has a whole planar group, one kernel does all three.
// The means are of g as it is rounded in the last step, so a group of one value gives exactly zero.
#include "cuda/interleaved.cuh"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/planar.cuh"
#include "cuda/team.cuh"

namespace warpnorm::cuda {
namespace {

// A sum or mean of h or g, and of the same times xhat.
template <typename Acc>
using Pair = Pack<Acc, 2>;

template <typename F>
struct Operands {
  typename F::Raw input, grad_output;

  static WARPNORM_DEVICE auto reader(const ChannelBackward& args) {
    return [&args](int64_t offset) {
      return Operands{F::read(args.input, offset), F::read(args.grad_output, offset)};
    };
  }
};

// One pack's h, and its d = x - pivot. affine(i) is the map of element i.
template <typename F>
struct Terms {
  typename F::Values d, h;

  template <typename Formula, typename AffineOf>
  WARPNORM_DEVICE Terms(const ChannelBackward& args, Formula formula, const Operands<F>& raw,
                        AffineOf&& affine)
      : d(F::widen(raw.input, args.input.dtype)),
        h(F::widen(raw.grad_output, args.grad_output.dtype)) {
    typename F::Values activated;
    unrolled<F::kSize>([&](int i) {
      activated[i] = affine(i)(d[i]);
      d[i] -= affine(i).pivot;
    });
    differentiate(formula, activated, h);
  }
};

// From sums of h and h * d to sums of h and h * xhat. Without statistics the slope of a ReLU is
// unknown, though it passes the gradient as it does at any NaN.
template <typename Acc>
WARPNORM_DEVICE Pair<Acc> normalised(const ChannelBackward& args, const Pair<Acc>& sums,
                                     const GroupStats<Acc>& stats) {
  const bool unknown = args.activation == Activation::Relu && isnan(stats.rstd);
  return {unknown ? stats.rstd : sums[0], fma(-stats.correction, sums[0], sums[1]) * stats.rstd};
}

// From a group's sums of g and g * xhat to the two means of the formula.
template <typename T>
WARPNORM_DEVICE Pair<T> means_from(const ChannelBackward& args, const ChannelPlan& plan,
                                   const Pair<T>& sums) {
  // With one value xhat^2 is 1, so a length's term is g itself, which then cancels exactly.
  if (args.reduction == Reduction::Length) {
    return plan.group_elements == 1 ? Pair<T>{sums[0], 0} : Pair<T>{0, sums[1]};
  }
  const T share = 1 / static_cast<T>(plan.group_elements);
  return {sums[0] * share, sums[1] * share};
}

// What the statistics add to grad_input, as slope * d + intercept.
template <typename Acc>
struct Feedback {
  Acc slope = 0, intercept = 0;

  Feedback() = default;
  WARPNORM_DEVICE Feedback(const GroupStats<Acc>& stats, const Pair<Acc>& means)
      : slope(-stats.rstd * means[1]), intercept(-fma(stats.correction, slope, means[0])) {}
};

template <typename F, typename Formula, typename AffineOf, typename FeedbackOf>
WARPNORM_DEVICE void write_gradient(const ChannelBackward& args, Formula formula, int64_t offset,
                                    const Operands<F>& raw, AffineOf&& affine,
                                    FeedbackOf&& feedback) {
  Terms<F> terms(args, formula, raw, affine);
  unrolled<F::kSize>([&](int i) { terms.h[i] *= affine(i).scale; });
  if (args.reduction != Reduction::Given) {  // Not zero times d, which may be infinite.
    unrolled<F::kSize>(
        [&](int i) { terms.h[i] += fma(feedback(i).slope, terms.d[i], feedback(i).intercept); });
  }
  write_values<F>(args.grad_input, offset, terms.h);
}

// A team to a slice of one channel.
template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kPlanarThreads, kBackwardThreads / kPlanarThreads)
    planar_backward_kernel(int64_t first_block, ChannelBackward args, ChannelPlan plan, Phase phase,
                           Pair<Acc>* partials, Pair<Acc>* means) {
  const int64_t block = first_block + blockIdx.x;
  const PlanarSlice slice(plan, phase == Phase::Apply ? reversed(plan, block) : block);
  const PlanarWalk<F::kSize> walk(plan, slice);
  const auto read = Operands<F>::reader(args);

  const int64_t channel = slice.series % args.channels;
  const int64_t group = slice.length > 0 ? slice.series / plan.group_channels : 0;
  const auto stats = load(stats_of<Acc>(args, group));
  const auto affine = [map = affine_of(args, stats, channel)](int) { return map; };

  Pair<Acc> sums{};
  if (phase != Phase::Apply) {
    Stream(walk, read).for_each(args.activation, [&](auto formula, const auto&, const auto& raw) {
      const Terms<F> terms(args, formula, raw, affine);
      Pair<Acc> pack{};
      unrolled<F::kSize>([&](int i) {
        pack[0] += terms.h[i];
        pack[1] = fma(terms.h[i], terms.d[i], pack[1]);
      });
      unrolled<2>([&](int i) { sums[i] += pack[i]; });
    });
    Team<Acc>().sum(sums.elements);
    sums = normalised(args, sums, stats);
    if (slice.length > 0 && threadIdx.x == 0) {
      if (partials) {
        store(partials + slice.index, sums);
      } else {
        write_scalar(args.grad_bias, channel, sums[0]);
        write_scalar(args.grad_weight, channel, sums[1]);
      }
    }
  }
  if (phase == Phase::Reduce || !args.grad_input.data) return;

  Feedback<Acc> feedback;
  if (phase == Phase::Both) {
    const Acc scale = affine(0).scale;
    feedback = {stats, means_from<Acc>(args, plan, {sums[0] * scale, sums[1] * scale})};
  } else if (means) {
    feedback = {stats, load(means + group)};
  }
  Stream(walk, read).for_each(args.activation, [&](auto formula, const auto& at, const auto& raw) {
    write_gradient<F>(args, formula, at.offset(), raw, affine, [&](int) { return feedback; });
  });
}

// A block to a slice of some channels.
template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBlockThreads, kBackwardThreads / kBlockThreads)
    interleaved_sums_kernel(int64_t first_block, ChannelBackward args, ChannelPlan plan,
                            Pair<Acc>* partials) {
  const InterleavedSlice<F::kSize> slice(args, plan, first_block + blockIdx.x);
  Stream stream(InterleavedWalk(args, plan, slice), Operands<F>::reader(args));

  Affine<Acc> affines[F::kSize];
  share_by_channel(args, plan, slice, affines, [&](int64_t channel, int64_t group) {
    return affine_of(args, load(stats_of<Acc>(args, group)), channel);
  });
  Pair<Acc> sums[F::kSize] = {};
  stream.for_each(args.activation, [&](auto formula, const auto&, const auto& raw) {
    const Terms<F> terms(args, formula, raw, [&](int i) { return affines[i]; });
    unrolled<F::kSize>([&](int i) {
      sums[i][0] += terms.h[i];
      sums[i][1] = fma(terms.h[i], terms.d[i], sums[i][1]);
    });
  });

  __syncthreads();  // Every thread has its affines, whose place the sums take.
  LaneMerge<F>::template stage<2>([&](int value, int i) { return sums[i][value]; });
  LaneMerge<F>::for_each(plan, slice, [&](const LaneMerge<F>& merge) {
    const int64_t series = slice.series(args, merge.channel);
    const auto stats = load(stats_of<Acc>(args, series / plan.group_channels));
    Pair<Acc> total;
    unrolled<2>(
        [&](int i) { total[i] = merge.sum([&](int lane) { return merge.staged(i, lane); }); });
    if (merge.writes) {
      store(partials + slice.partial(plan, merge.channel), normalised(args, total, stats));
    }
  });
}

template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBlockThreads, kBackwardThreads / kBlockThreads)
    interleaved_gradient_kernel(int64_t first_block, ChannelBackward args, ChannelPlan plan,
                                Pair<Acc>* means) {
  const InterleavedSlice<F::kSize> slice(args, plan, reversed(plan, first_block + blockIdx.x));
  Stream stream(InterleavedWalk(args, plan, slice), Operands<F>::reader(args));

  struct Coefficients {
    Affine<Acc> affine;
    Feedback<Acc> feedback;
  } own[F::kSize];
  share_by_channel(args, plan, slice, own, [&](int64_t channel, int64_t group) {
    const auto stats = load(stats_of<Acc>(args, group));
    const auto feedback = means ? Feedback<Acc>(stats, load(means + group)) : Feedback<Acc>();
    return Coefficients{affine_of(args, stats, channel), feedback};
  });
  stream.for_each(args.activation, [&](auto formula, const auto& at, const auto& raw) {
    write_gradient<F>(
        args, formula, at.offset(), raw, [&](int i) { return own[i].affine; },
        [&](int i) { return own[i].feedback; });
  });
}

// The first `channels` teams each total one channel's parameter gradients, over the samples. The
// next `groups` teams each find one group's means, over its channels. Either count may be zero.
template <typename Acc>
__global__ void __launch_bounds__(kBlockThreads)
    channel_totals_kernel(int64_t first_block, ChannelBackward args, ChannelPlan plan,
                          Pair<Acc>* partials, int64_t channels, int64_t groups, Pair<Acc>* means) {
  const int64_t team = (first_block + blockIdx.x) * blockDim.y + threadIdx.y;
  const int64_t group = team - channels;
  Pair<double> total{};
  const auto add = [&](int64_t index, double factor) {
    const auto partial = load(partials + index);
    unrolled<2>([&](int i) { total[i] += factor * partial[i]; });
  };
  if (team < channels) {
    const int64_t terms = plan.series / args.channels * plan.slices;
    for (int64_t i = threadIdx.x; i < terms; i += blockDim.x) {
      add((i / plan.slices * args.channels + team) * plan.slices + i % plan.slices, 1);
    }
  } else if (group < groups) {
    const int64_t terms = plan.group_channels * plan.slices;
    const int64_t first_channel = group % args.groups * plan.group_channels;
    const Acc rstd = load(&stats_of<Acc>(args, group)->rstd);
    for (int64_t i = threadIdx.x; i < terms; i += blockDim.x) {
      const Acc scale = rstd * scalar_or<Acc>(1, args.weight, first_channel + i / plan.slices);
      add(group * terms + i, scale);
    }
  }
  Team<double>().sum(total.elements);
  if (threadIdx.x > 0) return;

  if (team < channels) {
    write_scalar(args.grad_bias, team, static_cast<Acc>(total[0]));
    write_scalar(args.grad_weight, team, static_cast<Acc>(total[1]));
  } else if (group < groups) {
    total = means_from(args, plan, total);
    store(means + group, {static_cast<Acc>(total[0]), static_cast<Acc>(total[1])});
  }
}

template <typename F>
void launch_channel_backward(const ChannelBackward& args, const ChannelPlan& plan,
                             Runtime& runtime) {
  using Acc = typename F::Acc;
  // A fused kernel finds its own means, and its own parameter gradients if it sees every sample.
  const bool total_channels = (args.grad_weight.data || args.grad_bias.data) &&
                              !(plan.fused && plan.series == args.channels);
  const bool total_groups =
      args.grad_input.data && args.reduction != Reduction::Given && !plan.fused;
  const int64_t channels = total_channels ? args.channels : 0;
  const int64_t groups = total_groups ? plan.groups : 0;

  // One allocation, because each costs host time.
  const int64_t partial_count = channels + groups > 0 ? plan.series * plan.slices : 0;
  auto* partials = partial_count ? scratch<Pair<Acc>>(runtime, partial_count + groups) : nullptr;
  auto* means = groups ? partials + partial_count : nullptr;
  const auto launch_planar = [&](Phase phase) {
    launch<planar_backward_kernel<F>>(plan.launch, runtime, args, plan, phase, partials, means);
  };

  if (plan.fused) {
    launch_planar(Phase::Both);
  } else if (partials && plan.interleaved) {
    launch<interleaved_sums_kernel<F>>(plan.launch, runtime, args, plan, partials);
  } else if (partials) {
    launch_planar(Phase::Reduce);
  }
  if (partials) {
    const int64_t terms = std::max(plan.series / args.channels, plan.group_channels) * plan.slices;
    launch<channel_totals_kernel<Acc>>(plan_totals(channels + groups, terms), runtime, args, plan,
                                       partials, channels, groups, means);
  }
  if (plan.fused || !args.grad_input.data) return;
  if (!plan.interleaved) return launch_planar(Phase::Apply);
  launch<interleaved_gradient_kernel<F>>(plan_interleaved_apply(plan), runtime, args, plan, means);
}

}  // namespace

void channel_backward(const ChannelBackward& args, Runtime& runtime) {
  const ChannelPlan plan = plan_channel_backward(args, device_of(runtime));
  visit_format(plan.packing,
               [&]<typename F>(F) { launch_channel_backward<F>(args, plan, runtime); });
}

}  // namespace warpnorm::cuda
