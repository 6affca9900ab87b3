// The gradients of Group, Instance, Batch and Weight norm. With h the gradient of a ChannelMap's
// result and g = h * weight, grad_input = rstd * (g - mean(g) - xhat * mean(g * xhat)).
//
// Three steps: sum h and h * xhat over each slice of each channel; total those by group and by
// channel; and apply. When one team has a whole contiguous group, one kernel does all three.
#include "cuda/channels_last.cuh"
#include "cuda/contiguous.cuh"
#include "cuda/cuda_kernels.h"
#include "cuda/launch.cuh"
#include "cuda/team.cuh"

namespace warpnorm::cuda {
namespace {

template <typename F, bool WithResidual>
using BackwardPacks = ChannelPacks<F, /*Backward=*/true, WithResidual>;

// One pack's d = x - pivot, and its h. map(i) is the ChannelMap of element i.
template <typename F, bool Writes = false>
struct Terms {
  typename F::Values d, h;

  template <bool WithResidual, typename Formula, typename MapOf>
  WARPNORM_DEVICE Terms(const ChannelArguments& args, Formula formula, int64_t offset,
                        const BackwardPacks<F, WithResidual>& raw, MapOf&& map)
      : d(F::widen(raw.input, args.reads[kInput].dtype)) {
    const auto z = pack_of<F::kSize>([&](int i) {
      d[i] -= map(i).pivot;
      return map(i).template apply<Math<typename F::Acc>>(d[i]);
    });
    const PackAt<F, WithResidual, Writes> at{args, offset, raw.residual};
    h = ChannelNorm::finish_backward(at, formula, z,
                                     F::widen(raw.grad_output, args.reads[kGradOutput].dtype));
  }
};

// What turns one channel's h and d into its input gradient. rstd stays apart from the group_means,
// since its square can leave the range where the gradient does not.
template <typename Acc>
struct Projection {
  ChannelMap<Acc> map;
  Acc rstd;
  Totals<Acc> means;

  static WARPNORM_DEVICE Projection of(const ChannelArguments& args, const ChannelPlan& plan,
                                       ChannelMap<Acc> map, Acc rstd, Totals<Acc> means) {
    // A group of one value has a gradient of exactly zero, and a d that no activation sees.
    if (plan.group_elements == 1 && args.reduction != Reduction::Given) {
      map.scale -= map.scale;
      rstd -= rstd;
    }
    return {map, rstd, means};
  }
  WARPNORM_DEVICE Acc operator()(Acc h, Acc d) const {
    return fma(h, map.scale, -rstd * fma(d, means.products, means.terms));
  }
};

// of(i) is the Projection of element i.
template <typename F, bool WithResidual, typename Formula, typename ProjectionOf>
WARPNORM_DEVICE void write_gradient(const ChannelArguments& args, Formula formula, int64_t offset,
                                    const BackwardPacks<F, WithResidual>& raw, ProjectionOf&& of) {
  const Terms<F, true> terms(args, formula, offset, raw, [&](int i) { return of(i).map; });
  const auto write = [&](auto gradient) {
    write_values<F>(args.writes[kInput], offset, pack_of<F::kSize>(gradient));
  };
  if (args.reduction == Reduction::Given) {
    write([&](int i) { return terms.h[i] * of(i).map.scale; });
  } else {
    write([&](int i) { return of(i)(terms.h[i], terms.d[i]); });
  }
}

template <typename T>
WARPNORM_DEVICE Totals<T> team_totals(const Totals<T>& own) {
  T sums[] = {own.terms, own.products};
  Team<T>().sum(sums);
  return {sums[0], sums[1]};
}

template <typename Acc, typename T>
WARPNORM_DEVICE void write_parameter_gradients(const ChannelArguments& args, int64_t channel,
                                               const Totals<T>& totals) {
  write_scalar(args.writes[Bias::slot], channel, static_cast<Acc>(totals.terms));
  write_scalar(args.writes[Weight::slot], channel, static_cast<Acc>(totals.products));
}

// A team to a slice of one channel.
template <typename F, bool WithResidual, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kContiguousThreads, kBackwardThreads / kContiguousThreads)
    contiguous_backward_kernel(int64_t first_block, ChannelArguments args, ChannelPlan plan,
                               Phase phase, Totals<Acc>* partials, Totals<Acc>* means) {
  using Packs = BackwardPacks<F, WithResidual>;
  const int64_t block = first_block + blockIdx.x;
  const ContiguousSlice slice(plan, phase == Phase::Apply ? reversed(plan, block) : block);
  const ContiguousWalk<F::kSize> walk(plan, slice);

  const int64_t channel = plan.channels.remainder(slice.series);
  const int64_t group = slice.length > 0 ? plan.group_channels.divide(slice.series) : 0;
  const ChannelParameters<Acc> parameters(args, channel);
  const auto stats = load(stats_of<Acc>(args, group));
  Totals<Acc> own_means;
  if (phase == Phase::Apply && means) own_means = load(means + group);
  const auto map = parameters.map(stats);

  if (phase != Phase::Apply) {
    Totals<Acc> sums;
    auto stream = Packs::stream(args, walk);
    for_each_step(args, stream, [&](auto formula, const auto& at, const auto& raw) {
      const Terms<F> terms(args, formula, at.offset(), raw, [&](int) { return map; });
      Totals<Acc> pack;
      unrolled<F::kSize>([&](int i) { pack.template add<Math<Acc>>(terms.h[i], terms.d[i]); });
      sums += pack;
    });
    sums = channel_totals(args, team_totals(sums), stats);
    if (slice.length > 0 && threadIdx.x == 0) {
      if (partials) {
        store(partials + slice.index, sums);
      } else {
        write_parameter_gradients<Acc>(args, channel, sums);
      }
    }
    if (phase == Phase::Reduce || !args.writes[kInput].data) return;
    own_means = group_means(args, plan.group_elements, sums * parameters.weight(), stats);
  }

  const auto projection = Projection<Acc>::of(args, plan, map, stats.rstd, own_means);
  auto stream = Packs::stream(args, walk);
  for_each_step(args, stream, [&](auto formula, const auto& at, const auto& raw) {
    write_gradient(args, formula, at.offset(), raw, [&](int) { return projection; });
  });
}

// A block to a slice of some channels.
template <typename F, bool WithResidual, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBlockThreads, kBackwardThreads / kBlockThreads)
    channels_last_sums_kernel(int64_t first_block, ChannelArguments args, ChannelPlan plan,
                              Totals<Acc>* partials) {
  const ChannelsLastSlice<F::kSize> slice(args, plan, first_block + blockIdx.x);
  auto stream = BackwardPacks<F, WithResidual>::stream(args, ChannelsLastWalk(args, plan, slice));

  struct Entry {
    ChannelMap<Acc> map;
    Acc rstd, correction;
  };
  const ChannelTable<Entry, F::kSize> table(args, plan, slice, [&](ChannelSource from) {
    const ChannelParameters<Acc> parameters(args, from.parameter);
    const auto stats = load(stats_of<Acc>(args, from.group));
    return Entry{parameters.map(stats), stats.rstd, stats.correction};
  });
  ChannelMap<Acc> maps[F::kSize];
  unrolled<F::kSize>([&](int i) { maps[i] = table[i].map; });
  Totals<Acc> sums[F::kSize] = {};
  for_each_step(args, stream, [&](auto formula, const auto& at, const auto& raw) {
    const Terms<F> terms(args, formula, at.offset(), raw, [&](int i) { return maps[i]; });
    unrolled<F::kSize>([&](int i) { sums[i].template add<Math<Acc>>(terms.h[i], terms.d[i]); });
  });
  unrolled<F::kSize>([&](int i) {
    const GroupStats<Acc> stats{.rstd = table[i].rstd, .correction = table[i].correction};
    sums[i] = channel_totals(args, sums[i], stats);
  });

  __syncthreads();  // Every thread is done with the table, whose place the sums take.
  LaneMerge<F>::template stage<2>(
      [&](int value, int i) { return value == 0 ? sums[i].terms : sums[i].products; });
  LaneMerge<F>::for_each(plan, slice, [&](const LaneMerge<F>& merge) {
    const auto total = merge.sum(
        [&](int lane) { return Totals<Acc>{merge.staged(0, lane), merge.staged(1, lane)}; });
    if (merge.writes) store(partials + slice.partial(plan, merge.channel), total);
  });
}

template <typename F, bool WithResidual, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBlockThreads, kBackwardThreads / kBlockThreads)
    channels_last_gradient_kernel(int64_t first_block, ChannelArguments args, ChannelPlan plan,
                                  Totals<Acc>* means) {
  const ChannelsLastSlice<F::kSize> slice(args, plan, reversed(plan, first_block + blockIdx.x));
  auto stream = BackwardPacks<F, WithResidual>::stream(args, ChannelsLastWalk(args, plan, slice));

  const ChannelTable<Projection<Acc>, F::kSize> table(args, plan, slice, [&](ChannelSource from) {
    const ChannelParameters<Acc> parameters(args, from.parameter);
    const auto stats = load(stats_of<Acc>(args, from.group));
    const auto own_means = means ? load(means + from.group) : Totals<Acc>{};
    return Projection<Acc>::of(args, plan, parameters.map(stats), stats.rstd, own_means);
  });
  Projection<Acc> projections[F::kSize];
  unrolled<F::kSize>([&](int i) { projections[i] = table[i]; });
  for_each_step(args, stream, [&](auto formula, const auto& at, const auto& raw) {
    write_gradient(args, formula, at.offset(), raw, [&](int i) { return projections[i]; });
  });
}

// The first `channels` teams each total one channel's parameter gradients, over the samples. The
// next `groups` teams each find one group's means, over its channels. Either count may be zero. A
// group that spans the batch has one weight and bias, and its team writes their gradients too.
template <typename Acc>
__global__ void __launch_bounds__(kBlockThreads)
    channel_totals_kernel(int64_t first_block, ChannelArguments args, ChannelPlan plan,
                          Totals<Acc>* partials, int64_t channels, int64_t groups,
                          Totals<Acc>* means) {
  const int64_t team = (first_block + blockIdx.x) * blockDim.y + threadIdx.y;
  const int64_t group = team - channels;
  const bool over_batch = args.reduction != Reduction::Group;
  const Array& weights = args.reads[Weight::slot];
  Totals<double> total{};
  const auto add = [&](const Totals<Acc>& partial, double factor) {
    total += Totals<double>{partial.terms, partial.products} * factor;
  };
  const auto add_each = [&](int64_t terms, auto index_of) {
    const auto read = [&](const Indices& at) { return load(partials + index_of(at.index)); };
    stream_of(Indices{threadIdx.x, terms, blockDim.x}, read)
        .for_each([&](const Indices&, const Totals<Acc>& partial) { add(partial, 1); });
  };
  const int64_t terms = plan.group_channels * plan.slices;
  GroupStats<Acc> stats{};
  PendingScalar<Acc> weight;
  if (team < channels) {
    add_each(args.samples * plan.slices, [&](int64_t i) {
      return i + (plan.slices.divide(i) * (args.channels - 1) + team) * plan.slices;
    });
  } else if (group < groups && over_batch) {
    stats = load(stats_of<Acc>(args, group));
    weight = {weights, group};
    add_each(terms, [&](int64_t i) { return group * terms + i; });
  } else if (group < groups) {
    stats = load(stats_of<Acc>(args, group));
    const int64_t first_channel = plan.channels.remainder(group * plan.group_channels);
    struct Term {
      Totals<Acc> partial;
      PendingScalar<Acc> weight;
    };
    const auto read = [&](const Indices& at) {
      return Term{load(partials + group * terms + at.index),
                  {weights, first_channel + plan.slices.divide(at.index)}};
    };
    stream_of(Indices{threadIdx.x, terms, blockDim.x}, read)
        .for_each([&](const Indices&, const Term& term) {
          add(term.partial, term.weight.value_or(1, weights));
        });
  }
  total = team_totals(total);
  if (threadIdx.x > 0 || group >= groups) return;

  if (team < channels || over_batch) write_parameter_gradients<Acc>(args, team, total);
  if (team < channels || !means) return;
  if (over_batch) total = total * double{weight.value_or(1, weights)};
  total = group_means(args, plan.group_elements, total, stats);
  store(means + group, {static_cast<Acc>(total.terms), static_cast<Acc>(total.products)});
}

template <typename F, bool WithResidual>
void launch_channel_backward(const ChannelArguments& args, const ChannelPlan& plan,
                             Runtime& runtime) {
  using Acc = typename F::Acc;
  // A fused kernel finds its own means, and its own parameter gradients if it sees every sample.
  const bool totals_parameters = (args.writes[Weight::slot].data || args.writes[Bias::slot].data) &&
                                 !(plan.fused && plan.series == args.channels);
  const bool totals_means =
      args.writes[kInput].data && args.reduction != Reduction::Given && !plan.fused;
  const bool over_batch = args.reduction != Reduction::Group;
  const int64_t channels = totals_parameters && !over_batch ? args.channels : 0;
  const int64_t groups = totals_means || (totals_parameters && over_batch) ? plan.groups : 0;

  // One allocation, because each costs host time.
  const int64_t partial_count = channels + groups > 0 ? plan.series * plan.slices : 0;
  auto* partials = partial_count ? scratch<Totals<Acc>>(runtime, partial_count + groups) : nullptr;
  auto* means = totals_means ? partials + partial_count : nullptr;
  const auto launch_contiguous = [&](Phase phase) {
    launch<contiguous_backward_kernel<F, WithResidual>>(plan.launch, runtime, args, plan, phase,
                                                        partials, means);
  };

  if (plan.fused) {
    launch_contiguous(Phase::Both);
  } else if (partials && plan.channels_last) {
    launch<channels_last_sums_kernel<F, WithResidual>>(plan.launch, runtime, args, plan, partials);
  } else if (partials) {
    launch_contiguous(Phase::Reduce);
  }
  if (partials) {
    const int64_t terms =
        std::max<int64_t>(plan.series / args.channels, plan.group_channels) * plan.slices;
    launch<channel_totals_kernel<Acc>>(plan_totals(channels + groups, terms), runtime, args, plan,
                                       partials, channels, groups, means);
  }
  if (plan.fused || !args.writes[kInput].data) return;
  if (!plan.channels_last) return launch_contiguous(Phase::Apply);
  launch<channels_last_gradient_kernel<F, WithResidual>>(plan_channels_last_apply(plan), runtime,
                                                         args, plan, means);
}

}  // namespace

void channel_backward(const ChannelArguments& call, Runtime& runtime) {
  ChannelArguments args = call;
  const ChannelPlan plan = plan_channels(args, /*backward=*/true, device_of(runtime));
  visit_variant(args, plan, [&]<typename F, bool WithResidual>() {
    launch_channel_backward<F, WithResidual>(args, plan, runtime);
  });
}

}  // namespace warpnorm::cuda
