// Group, Instance, Batch and Weight norm.
//
// Three steps: summarise each slice, merge the summaries of each group, and apply. When one team
// has a whole contiguous group, one kernel does all three and reads the group again from cache.
// Given statistics need only the last step.
#include "cuda/channels_last.cuh"
#include "cuda/contiguous.cuh"
#include "cuda/cuda_kernels.h"
#include "cuda/launch.cuh"
#include "cuda/team.cuh"

namespace warpnorm::cuda {
namespace {

template <typename Acc, typename T>
WARPNORM_DEVICE GroupStats<Acc> stats_from(const ChannelArguments& args, const ChannelPlan& plan,
                                           const MeanVariance<T>& moments) {
  return measured_stats<Acc, Math<T>>(args, plan.group_elements, moments.pivot,
                                      Moments<T>{moments.correction, moments.variance});
}

// The statistics to apply to a group. Given ones come straight from their operands, and the one
// caller that `saves` keeps them for backward.
template <typename Acc>
WARPNORM_DEVICE GroupStats<Acc> stats_to_apply(const ChannelArguments& args, int64_t group,
                                               bool saves) {
  if (args.reduction != Reduction::Given) return load(stats_of<Acc>(args, group));
  const Array &means = args.reads[GivenMean::slot], &variances = args.reads[GivenVariance::slot];
  const PendingScalar<Acc> mean(means, group), variance(variances, group);
  const auto stats =
      given_stats<ExactAtOne<Acc>>(args, mean.value_or(0, means), variance.value_or(1, variances));
  if (saves) store(stats_of<Acc>(args, group), stats);
  return stats;
}

template <typename F, bool WithResidual = false>
using ForwardPacks = ChannelPacks<F, /*Backward=*/false, WithResidual>;

// map(i) is the ChannelMap of element i of the pack.
template <typename F, bool WithResidual, typename Formula, typename MapOf>
WARPNORM_DEVICE void write_output(const ChannelArguments& args, Formula formula, int64_t offset,
                                  const ForwardPacks<F, WithResidual>& raw, MapOf&& map) {
  const auto x = F::widen(raw.input, args.reads[kInput].dtype);
  const auto z = pack_of<F::kSize>(
      [&](int i) { return map(i).template apply<Math<typename F::Acc>>(x[i] - map(i).pivot); });
  const PackAt<F, WithResidual> at{args, offset, raw.residual};
  write_values<F>(args.writes[kOutput], offset, ChannelNorm::finish(at, formula, z));
}

// A team to a slice of a group.
template <typename F, bool WithResidual, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kContiguousThreads, kForwardThreads / kContiguousThreads)
    contiguous_forward_kernel(int64_t first_block, ChannelArguments args, ChannelPlan plan,
                              Phase phase, MeanVariance<Acc>* summaries) {
  const auto find_slice = [&] {
    const int64_t block = first_block + afresh(blockIdx.x);
    return ContiguousSlice(plan, phase == Phase::Apply ? reversed(plan, block) : block);
  };
  ContiguousSlice slice = find_slice();
  const ContiguousWalk<F::kSize> walk(plan, slice);

  MeanVariance<Acc> moments;
  const int count = slice.length * F::kSize;
  if (phase != Phase::Apply) {
    moments = detail::mean_variance<Acc>(Team<Acc>(), 1 / static_cast<Acc>(count), [&](Acc pivot) {
      Sums<Acc> total;
      ForwardPacks<F>::stream(args, walk).for_each([&](const auto&, const auto& raw) {
        const auto x = F::widen(raw.input, args.reads[kInput].dtype);
        Sums<Acc> sums;
        unrolled<F::kSize>([&](int i) { sums.add(x[i] - pivot); });
        total.values += sums.values;
        total.squares += sums.squares;
      });
      return total;
    });
    slice = find_slice();  // Which spares its registers during the reduction.
  }
  if (count == 0) return;
  if (phase == Phase::Reduce) {
    if (threadIdx.x == 0) store(summaries + slice.index, moments);
    return;
  }

  auto stream = ForwardPacks<F, WithResidual>::stream(args, walk);
  const bool saves = slice.begin == 0 && threadIdx.x == 0;
  const auto stats = phase == Phase::Both ? stats_from<Acc>(args, plan, moments)
                                          : stats_to_apply<Acc>(args, slice.series, saves);
  if (phase == Phase::Both && saves) store(stats_of<Acc>(args, slice.series), stats);

  const int64_t first_channel = plan.channels.remainder(slice.series * plan.series_channels);
  if (!WithResidual && plan.series_channels > 1) {  // A group of channels takes no residual.
    return for_each_step(args, stream, [&](auto formula, const auto& at, const auto& raw) {
      const auto map = ChannelParameters<Acc>(args, first_channel + at.run()).map(stats);
      write_output(args, formula, at.offset(), raw, [&](int) { return map; });
    });
  }
  const auto map = ChannelParameters<Acc>(args, first_channel).map(stats);
  for_each_step(args, stream, [&](auto formula, const auto& at, const auto& raw) {
    write_output(args, formula, at.offset(), raw, [&](int) { return map; });
  });
}

// The sums of d and of d^2 over `count` values, had d been measured from a pivot `shift` higher.
template <typename Acc>
WARPNORM_DEVICE Sums<Acc> shifted(const Sums<Acc>& sums, Acc count, Acc shift) {
  const Acc values = fma(-count, shift, sums.values);
  return {values, fma(-shift, sums.values + values, sums.squares)};
}

// A block to a slice of some channels. Among so many channels one would nearly always ask for a
// second pass, so each thread instead moves its pivots to the mean so far, each time that its count
// has doubled. The mean of half the values lies within a deviation of the mean of all.
template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBlockThreads, kForwardThreads / kBlockThreads)
    channels_last_summary_kernel(int64_t first_block, ChannelArguments args, ChannelPlan plan,
                                 MeanVariance<Acc>* summaries) {
  const ChannelsLastSlice<F::kSize> slice(args, plan, first_block + blockIdx.x);
  auto stream = ForwardPacks<F>::stream(args, ChannelsLastWalk(args, plan, slice));

  auto pivots = F::widen(stream.first().input, args.reads[kInput].dtype);
  Sums<Acc> sums[F::kSize];
  int seen = 0;
  stream.for_each_in_batches(
      [&](const auto&, const auto& raw) {
        const auto x = F::widen(raw.input, args.reads[kInput].dtype);
        unrolled<F::kSize>([&](int i) { sums[i].add(x[i] - pivots[i]); });
      },
      [&] {
        seen += kTilePacks;
        if (seen & (seen - 1)) return;
        const Acc count = seen, inverse_count = Math<Acc>::reciprocal(count);
        unrolled<F::kSize>([&](int i) {
          const Acc mean = fma(sums[i].values, inverse_count, pivots[i]);
          sums[i] = shifted(sums[i], count, mean - pivots[i]);
          pivots[i] = mean;
        });
      });

  enum { kPivot, kValues, kSquares };
  LaneMerge<F>::template stage<3>([&](int value, int i) {
    return value == kPivot ? pivots[i] : value == kValues ? sums[i].values : sums[i].squares;
  });
  const int steps = slice.length / plan.lanes, longer = slice.length - steps * plan.lanes;
  const Acc inverse_length = 1 / static_cast<Acc>(slice.length);
  LaneMerge<F>::for_each(plan, slice, [&](const LaneMerge<F>& merge) {
    // The smaller of two is no outlier, about which a small mean would lose its digits.
    const Acc first = merge.staged(kPivot, 0), last = merge.staged(kPivot, merge.lanes - 1);
    MeanVariance<Acc> moments{fabs(last) < fabs(first) ? last : first};
    const auto about_mean = [&](int lane) {
      return shifted<Acc>({merge.staged(kValues, lane), merge.staged(kSquares, lane)},
                          steps + (lane < longer), -moments.center(merge.staged(kPivot, lane)));
    };
    moments.correction =
        inverse_length * merge.sum([&](int lane) { return about_mean(lane).values; });
    moments.variance =
        inverse_length * merge.sum([&](int lane) { return about_mean(lane).squares; });
    if (merge.writes) store(summaries + slice.partial(plan, merge.channel), moments);
  });
}

template <typename F, bool WithResidual, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBlockThreads, kForwardThreads / kBlockThreads)
    channels_last_apply_kernel(int64_t first_block, ChannelArguments args, ChannelPlan plan) {
  const ChannelsLastSlice<F::kSize> slice(args, plan, reversed(plan, first_block + blockIdx.x));
  auto stream = ForwardPacks<F, WithResidual>::stream(args, ChannelsLastWalk(args, plan, slice));

  const ChannelTable<ChannelMap<Acc>, F::kSize> table(args, plan, slice, [&](ChannelSource from) {
    const ChannelParameters<Acc> parameters(args, from.parameter);
    return parameters.map(stats_to_apply<Acc>(args, from.group, from.first && slice.slice == 0));
  });
  ChannelMap<Acc> maps[F::kSize];
  unrolled<F::kSize>([&](int i) { maps[i] = table[i]; });
  for_each_step(args, stream, [&](auto formula, const auto& at, const auto& raw) {
    write_output(args, formula, at.offset(), raw, [&](int i) { return maps[i]; });
  });
}

// One channel's running statistics. Make this early, and the wait for them is shared.
template <typename Acc>
class RunningChannel {
 public:
  RunningChannel() = default;
  WARPNORM_DEVICE RunningChannel(const RunningUpdate& args, int64_t channel)
      : mean_(args.mean, channel), variance_(args.variance, channel) {}

  // Replaces them by update(Running).
  template <typename Update>
  WARPNORM_DEVICE void replace(const RunningUpdate& args, int64_t channel, Update update) const {
    const Running now =
        update({mean_.value_or(0, args.mean), variance_.value_or(0, args.variance)});
    write_scalar(args.mean, channel, static_cast<Acc>(now.mean));
    write_scalar(args.variance, channel, static_cast<Acc>(now.variance));
  }

 private:
  PendingScalar<Acc> mean_, variance_;
};

// A team to a group, whose `terms` summaries are adjacent. They are merged in double. The team also
// updates the group's running statistics, if the call has any.
template <typename Acc>
__global__ void __launch_bounds__(kBlockThreads)
    merge_summaries_kernel(int64_t first_block, ChannelArguments args, ChannelPlan plan,
                           MeanVariance<Acc>* summaries, int64_t terms) {
  const int64_t group = (first_block + blockIdx.x) * blockDim.y + threadIdx.y;
  const bool writes = group < plan.groups && threadIdx.x == 0;
  RunningChannel<Acc> running;
  if (writes) running = {args.running, group};

  const Indices walk{threadIdx.x, group < plan.groups ? terms : 0, blockDim.x};
  const auto read = [&](const Indices& at) { return load(summaries + group * terms + at.index); };
  const int step_elements = plan.channels_last ? 1 : plan.packing.size;
  const double whole = plan.slice_length * step_elements;
  const double last = slice_length(plan, plan.slices - 1) * step_elements;
  const auto moments =
      detail::mean_variance<double>(Team<double>(), 1.0 / plan.group_elements, [&](double pivot) {
        Sums<double> sums;
        stream_of(walk, read).for_each([&](const Indices& at, const MeanVariance<Acc>& summary) {
          const double count = plan.slices.remainder(at.index + 1) == 0 ? last : whole;
          const double delta = (summary.pivot - pivot) + summary.correction;
          sums.values = fma(count, delta, sums.values);
          sums.squares = fma(count, fma(delta, delta, double{summary.variance}), sums.squares);
        });
        return sums;
      });
  if (!writes) return;
  const auto stats = stats_from<Acc>(args, plan, moments);
  store(stats_of<Acc>(args, group), stats);
  if (!args.running.mean.data) return;
  running.replace(args.running, group, [&](Running old) {
    return blended(old, args.running, running_of(stats), /*samples=*/1);
  });
}

// A thread to a channel.
template <typename Acc>
__global__ void __launch_bounds__(kBlockThreads)
    running_update_kernel(int64_t first_block, RunningUpdate args) {
  const int64_t channel = (first_block + blockIdx.x) * blockDim.y + threadIdx.y;
  if (channel >= args.channels) return;
  RunningChannel<Acc>(args, channel).replace(args, channel, [&](Running old) {
    return updated<Acc>(old, args, channel);
  });
}

}  // namespace

void channel_forward(const ChannelArguments& call, Runtime& runtime) {
  ChannelArguments args = call;
  const ChannelPlan plan = plan_channels(args, /*backward=*/false, device_of(runtime));
  visit_variant(args, plan, [&]<typename F, bool WithResidual>() {
    using Acc = typename F::Acc;
    MeanVariance<Acc>* summaries = nullptr;
    const auto launch_contiguous = [&](Phase phase) {
      launch<contiguous_forward_kernel<F, WithResidual>>(plan.launch, runtime, args, plan, phase,
                                                         summaries);
    };
    if (plan.fused) {
      launch_contiguous(Phase::Both);
      if (args.running.mean.data) running_update(args.running, runtime);
      return;
    }

    if (args.reduction != Reduction::Given) {
      summaries = scratch<MeanVariance<Acc>>(runtime, plan.series * plan.slices);
      if (plan.channels_last) {
        launch<channels_last_summary_kernel<F>>(plan.launch, runtime, args, plan, summaries);
      } else {
        launch_contiguous(Phase::Reduce);
      }
      const int64_t terms = plan.series / plan.groups * plan.slices;
      launch<merge_summaries_kernel<Acc>>(plan_totals(plan.groups, terms), runtime, args, plan,
                                          summaries, terms);
    }
    if (!plan.channels_last) return launch_contiguous(Phase::Apply);
    launch<channels_last_apply_kernel<F, WithResidual>>(plan_channels_last_apply(plan), runtime,
                                                        args, plan);
  });
}

void running_update(const RunningUpdate& args, Runtime& runtime) {
  const Launch shape = plan_totals(args.channels, 1);
  if (args.types.narrowest == DType::Float64) {
    launch<running_update_kernel<double>>(shape, runtime, args);
  } else {
    launch<running_update_kernel<float>>(shape, runtime, args);
  }
}

}  // namespace warpnorm::cuda
