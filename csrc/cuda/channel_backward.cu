// The gradients of Group, Instance, Batch and Weight norm. h is the gradient of a ChannelMap's
// result. Here g is h * scale, which has rstd folded in: that saves two registers for each channel.
//
// Three steps: sum h and h * xhat over each slice of each channel; total those by group and by
// channel; and apply. When one team has a whole contiguous group, one kernel does all three.
// The means are of g as it is rounded in the last step, so a group of one value gives exactly zero.
#include "cuda/channels_last.cuh"
#include "cuda/contiguous.cuh"
#include "cuda/cuda_kernels.h"
#include "cuda/launch.cuh"
#include "cuda/team.cuh"

namespace warpnorm::cuda {
namespace {

// One pack's d = x - pivot, and its h. map(i) is the ChannelMap of element i.
template <typename F, bool Writes = false>
struct Terms {
  typename F::Values d, h;

  template <typename Formula, typename MapOf>
  WARPNORM_DEVICE Terms(const ChannelArguments& args, Formula formula, int64_t offset,
                        const BackwardPacks<F>& raw, MapOf&& map)
      : d(F::widen(raw.input, args.reads[kInput].dtype)) {
    const auto z = pack_of<F::kSize>([&](int i) {
      d[i] -= map(i).pivot;
      return map(i).template apply<Math<typename F::Acc>>(d[i]);
    });
    h = ChannelNorm::finish_backward(PackAt<F, Writes>{args, offset}, formula, z,
                                     F::widen(raw.grad_output, args.reads[kGradOutput].dtype));
  }
};

// means(i) is the group_means of element i.
template <typename F, typename Formula, typename MapOf, typename MeansOf>
WARPNORM_DEVICE void write_gradient(const ChannelArguments& args, Formula formula, int64_t offset,
                                    const BackwardPacks<F>& raw, MapOf&& map, MeansOf&& means) {
  const Terms<F, true> terms(args, formula, offset, raw, map);
  auto g = pack_of<F::kSize>([&](int i) { return terms.h[i] * map(i).scale; });
  if (args.reduction != Reduction::Given) {
    unrolled<F::kSize>(
        [&](int i) { g[i] = project<Math<typename F::Acc>>(g[i], terms.d[i], means(i)); });
  }
  write_values<F>(args.writes[kInput], offset, g);
}

template <typename T>
WARPNORM_DEVICE Totals<T> team_totals(const Totals<T>& own) {
  T sums[] = {own.terms, own.products};
  Team<T>().sum(sums);
  return {sums[0], sums[1]};
}

// A team to a slice of one channel.
template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kContiguousThreads, kBackwardThreads / kContiguousThreads)
    contiguous_backward_kernel(int64_t first_block, ChannelArguments args, ChannelPlan plan,
                               Phase phase, Totals<Acc>* partials, Totals<Acc>* means) {
  const int64_t block = first_block + blockIdx.x;
  const ContiguousSlice slice(plan, phase == Phase::Apply ? reversed(plan, block) : block);
  const ContiguousWalk<F::kSize> walk(plan, slice);
  const auto read = BackwardPacks<F>::reader(args);

  const int64_t channel = slice.series % args.channels;
  const int64_t group = slice.length > 0 ? slice.series / plan.group_channels : 0;
  const auto stats = load(stats_of<Acc>(args, group));
  const auto map = [own = map_of(args, stats, channel)](int) { return own; };

  Totals<Acc> sums;
  if (phase != Phase::Apply) {
    for_each_step(args, Stream(walk, read), [&](auto formula, const auto& at, const auto& raw) {
      const Terms<F> terms(args, formula, at.offset(), raw, map);
      Totals<Acc> pack;
      unrolled<F::kSize>([&](int i) { pack.template add<Math<Acc>>(terms.h[i], terms.d[i]); });
      sums += pack;
    });
    sums = channel_totals(args, team_totals(sums), stats);
    if (slice.length > 0 && threadIdx.x == 0) {
      if (partials) {
        store(partials + slice.index, sums);
      } else {
        write_scalar(args.writes[Bias::slot], channel, sums.terms);
        write_scalar(args.writes[Weight::slot], channel, sums.products);
      }
    }
  }
  if (phase == Phase::Reduce || !args.writes[kInput].data) return;

  Totals<Acc> own;
  if (phase == Phase::Both) {
    own = group_means(args, plan.group_elements, sums * map(0).scale, stats);
  } else if (means) {
    own = load(means + group);
  }
  for_each_step(args, Stream(walk, read), [&](auto formula, const auto& at, const auto& raw) {
    write_gradient<F>(args, formula, at.offset(), raw, map, [&](int) { return own; });
  });
}

// A block to a slice of some channels.
template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBlockThreads, kBackwardThreads / kBlockThreads)
    channels_last_sums_kernel(int64_t first_block, ChannelArguments args, ChannelPlan plan,
                              Totals<Acc>* partials) {
  const ChannelsLastSlice<F::kSize> slice(args, plan, first_block + blockIdx.x);
  Stream stream(ChannelsLastWalk(args, plan, slice), BackwardPacks<F>::reader(args));

  ChannelMap<Acc> maps[F::kSize];
  share_by_channel(args, plan, slice, maps, [&](int64_t channel, int64_t group) {
    return map_of(args, load(stats_of<Acc>(args, group)), channel);
  });
  Totals<Acc> sums[F::kSize] = {};
  for_each_step(args, stream, [&](auto formula, const auto& at, const auto& raw) {
    const Terms<F> terms(args, formula, at.offset(), raw, [&](int i) { return maps[i]; });
    unrolled<F::kSize>([&](int i) { sums[i].template add<Math<Acc>>(terms.h[i], terms.d[i]); });
  });

  __syncthreads();  // Every thread has its maps, whose place the sums take.
  LaneMerge<F>::template stage<2>(
      [&](int value, int i) { return value == 0 ? sums[i].terms : sums[i].products; });
  LaneMerge<F>::for_each(plan, slice, [&](const LaneMerge<F>& merge) {
    const int64_t series = slice.series(args, merge.channel);
    const auto stats = load(stats_of<Acc>(args, series / plan.group_channels));
    const auto total = merge.sum(
        [&](int lane) { return Totals<Acc>{merge.staged(0, lane), merge.staged(1, lane)}; });
    if (merge.writes) {
      store(partials + slice.partial(plan, merge.channel), channel_totals(args, total, stats));
    }
  });
}

template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBlockThreads, kBackwardThreads / kBlockThreads)
    channels_last_gradient_kernel(int64_t first_block, ChannelArguments args, ChannelPlan plan,
                                  Totals<Acc>* means) {
  const ChannelsLastSlice<F::kSize> slice(args, plan, reversed(plan, first_block + blockIdx.x));
  Stream stream(ChannelsLastWalk(args, plan, slice), BackwardPacks<F>::reader(args));

  struct Coefficients {
    ChannelMap<Acc> map;
    Acc mean_term, mean_product;
  } own[F::kSize];
  share_by_channel(args, plan, slice, own, [&](int64_t channel, int64_t group) {
    const auto mean = means ? load(means + group) : Totals<Acc>{};
    return Coefficients{map_of(args, load(stats_of<Acc>(args, group)), channel), mean.terms,
                        mean.products};
  });
  for_each_step(args, stream, [&](auto formula, const auto& at, const auto& raw) {
    write_gradient<F>(
        args, formula, at.offset(), raw, [&](int i) { return own[i].map; },
        [&](int i) { return Totals<Acc>{own[i].mean_term, own[i].mean_product}; });
  });
}

// The first `channels` teams each total one channel's parameter gradients, over the samples. The
// next `groups` teams each find one group's means, over its channels. Either count may be zero.
template <typename Acc>
__global__ void __launch_bounds__(kBlockThreads)
    channel_totals_kernel(int64_t first_block, ChannelArguments args, ChannelPlan plan,
                          Totals<Acc>* partials, int64_t channels, int64_t groups,
                          Totals<Acc>* means) {
  const int64_t team = (first_block + blockIdx.x) * blockDim.y + threadIdx.y;
  const int64_t group = team - channels;
  Totals<double> total{};
  const auto add = [&](int64_t index, double factor) {
    const auto partial = load(partials + index);
    total += Totals<double>{partial.terms, partial.products} * factor;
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
      const Acc scale =
          rstd * scalar_or<Acc>(1, args.reads[Weight::slot], first_channel + i / plan.slices);
      add(group * terms + i, scale);
    }
  }
  total = team_totals(total);
  if (threadIdx.x > 0) return;

  if (team < channels) {
    write_scalar(args.writes[Bias::slot], team, static_cast<Acc>(total.terms));
    write_scalar(args.writes[Weight::slot], team, static_cast<Acc>(total.products));
  } else if (group < groups) {
    total = group_means(args, plan.group_elements, total, load(stats_of<Acc>(args, group)));
    store(means + group, {static_cast<Acc>(total.terms), static_cast<Acc>(total.products)});
  }
}

template <typename F>
void launch_channel_backward(const ChannelArguments& args, const ChannelPlan& plan,
                             Runtime& runtime) {
  using Acc = typename F::Acc;
  // A fused kernel finds its own means, and its own parameter gradients if it sees every sample.
  const bool total_channels = (args.writes[Weight::slot].data || args.writes[Bias::slot].data) &&
                              !(plan.fused && plan.series == args.channels);
  const bool total_groups =
      args.writes[kInput].data && args.reduction != Reduction::Given && !plan.fused;
  const int64_t channels = total_channels ? args.channels : 0;
  const int64_t groups = total_groups ? plan.groups : 0;

  // One allocation, because each costs host time.
  const int64_t partial_count = channels + groups > 0 ? plan.series * plan.slices : 0;
  auto* partials = partial_count ? scratch<Totals<Acc>>(runtime, partial_count + groups) : nullptr;
  auto* means = groups ? partials + partial_count : nullptr;
  const auto launch_contiguous = [&](Phase phase) {
    launch<contiguous_backward_kernel<F>>(plan.launch, runtime, args, plan, phase, partials, means);
  };

  if (plan.fused) {
    launch_contiguous(Phase::Both);
  } else if (partials && plan.channels_last) {
    launch<channels_last_sums_kernel<F>>(plan.launch, runtime, args, plan, partials);
  } else if (partials) {
    launch_contiguous(Phase::Reduce);
  }
  if (partials) {
    const int64_t terms = std::max(plan.series / args.channels, plan.group_channels) * plan.slices;
    launch<channel_totals_kernel<Acc>>(plan_totals(channels + groups, terms), runtime, args, plan,
                                       partials, channels, groups, means);
  }
  if (plan.fused || !args.writes[kInput].data) return;
  if (!plan.channels_last) return launch_contiguous(Phase::Apply);
  launch<channels_last_gradient_kernel<F>>(plan_channels_last_apply(plan), runtime, args, plan,
                                           means);
}

}  // namespace

void channel_backward(const ChannelArguments& args, Runtime& runtime) {
  const ChannelPlan plan = plan_channels(args, /*backward=*/true, device_of(runtime));
  visit_format(plan.packing,
               [&]<typename F>(F) { launch_channel_backward<F>(args, plan, runtime); });
}

}  // namespace warpnorm::cuda
