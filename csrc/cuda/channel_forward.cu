// Group, Instance, Batch and Weight norm.
//
// Three steps: summarise each slice, merge the summaries of each group, and apply. When one team
// has a whole contiguous group, one kernel does all three and reads the group again from cache.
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

// map(i) is the ChannelMap of element i of the pack.
template <typename F, bool InputAlone = false, typename Formula, typename MapOf>
WARPNORM_DEVICE void write_output(const ChannelArguments& args, Formula formula, int64_t offset,
                                  const typename F::Raw& raw, MapOf&& map) {
  const auto x = F::widen(raw, args.reads[kInput].dtype);
  const auto z = pack_of<F::kSize>(
      [&](int i) { return map(i).template apply<Math<typename F::Acc>>(x[i] - map(i).pivot); });
  write_values<F>(args.writes[kOutput], offset,
                  ChannelNorm::finish(PackAt<F, false, InputAlone>{args, offset}, formula, z));
}

template <typename F>
WARPNORM_DEVICE auto input_reader(const ChannelArguments& args) {
  return [&args](int64_t offset) { return F::read(args.reads[kInput], offset); };
}

// A team to a slice of a group.
template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kContiguousThreads, kForwardThreads / kContiguousThreads)
    contiguous_forward_kernel(int64_t first_block, ChannelArguments args, ChannelPlan plan,
                              Phase phase, MeanVariance<Acc>* summaries) {
  const int64_t block = first_block + blockIdx.x;
  const ContiguousSlice slice(plan, phase == Phase::Apply ? reversed(plan, block) : block);
  const ContiguousWalk<F::kSize> walk(plan, slice);
  const auto read = input_reader<F>(args);

  MeanVariance<Acc> moments;
  const int count = slice.length * F::kSize;
  if (phase != Phase::Apply) {
    moments = detail::mean_variance<Acc>(Team<Acc>(), 1 / static_cast<Acc>(count), [&](Acc pivot) {
      Sums<Acc> total;
      Stream(walk, read).for_each([&](const auto&, const auto& raw) {
        const auto x = F::widen(raw, args.reads[kInput].dtype);
        Sums<Acc> sums;
        unrolled<F::kSize>([&](int i) { sums.add(x[i] - pivot); });
        total.values += sums.values;
        total.squares += sums.squares;
      });
      return total;
    });
  }
  if (count == 0) return;
  if (phase == Phase::Reduce) {
    if (threadIdx.x == 0) store(summaries + slice.index, moments);
    return;
  }

  Stream stream(walk, read);
  GroupStats<Acc>* saved = stats_of<Acc>(args, slice.series);
  const auto stats = phase == Phase::Both ? stats_from<Acc>(args, plan, moments) : load(saved);
  if (phase == Phase::Both && threadIdx.x == 0) store(saved, stats);

  const int64_t first_channel = slice.series * plan.series_channels % args.channels;
  if (plan.series_channels > 1) {  // Then it is a group, which takes no further operand.
    return for_each_step(args, stream, [&](auto formula, const auto& at, const auto& raw) {
      const auto map = map_of(args, stats, first_channel + at.run());
      write_output<F, true>(args, formula, at.offset(), raw, [&](int) { return map; });
    });
  }
  const auto map = map_of(args, stats, first_channel);
  for_each_step(args, stream, [&](auto formula, const auto& at, const auto& raw) {
    write_output<F>(args, formula, at.offset(), raw, [&](int) { return map; });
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
  Stream stream(ChannelsLastWalk(args, plan, slice), input_reader<F>(args));

  auto pivots = F::widen(stream.first(), args.reads[kInput].dtype);
  Sums<Acc> sums[F::kSize];
  int seen = 0;
  stream.for_each_in_batches(
      [&](const auto&, const auto& raw) {
        const auto x = F::widen(raw, args.reads[kInput].dtype);
        unrolled<F::kSize>([&](int i) { sums[i].add(x[i] - pivots[i]); });
      },
      [&] {
        seen += kTilePacks;
        if (seen & (seen - 1)) return;
        const Acc count = seen, share = Math<Acc>::reciprocal(count);
        unrolled<F::kSize>([&](int i) {
          const Acc mean = fma(sums[i].values, share, pivots[i]);
          sums[i] = shifted(sums[i], count, mean - pivots[i]);
          pivots[i] = mean;
        });
      });

  enum { kPivot, kValues, kSquares };
  LaneMerge<F>::template stage<3>([&](int value, int i) {
    return value == kPivot ? pivots[i] : value == kValues ? sums[i].values : sums[i].squares;
  });
  const int steps = slice.length / plan.lanes, longer = slice.length - steps * plan.lanes;
  const Acc share = 1 / static_cast<Acc>(slice.length);
  LaneMerge<F>::for_each(plan, slice, [&](const LaneMerge<F>& merge) {
    // The smaller of two is no outlier, about which a small mean would lose its digits.
    const Acc first = merge.staged(kPivot, 0), last = merge.staged(kPivot, merge.lanes - 1);
    MeanVariance<Acc> moments{fabs(last) < fabs(first) ? last : first};
    const auto about_mean = [&](int lane) {
      return shifted<Acc>({merge.staged(kValues, lane), merge.staged(kSquares, lane)},
                          steps + (lane < longer), -moments.center(merge.staged(kPivot, lane)));
    };
    moments.correction = share * merge.sum([&](int lane) { return about_mean(lane).values; });
    moments.variance = share * merge.sum([&](int lane) { return about_mean(lane).squares; });
    if (merge.writes) store(summaries + slice.partial(plan, merge.channel), moments);
  });
}

template <typename F>
__global__ void __launch_bounds__(kBlockThreads, kForwardThreads / kBlockThreads)
    channels_last_apply_kernel(int64_t first_block, ChannelArguments args, ChannelPlan plan) {
  using Acc = typename F::Acc;
  const ChannelsLastSlice<F::kSize> slice(args, plan, reversed(plan, first_block + blockIdx.x));
  Stream stream(ChannelsLastWalk(args, plan, slice), input_reader<F>(args));

  ChannelMap<Acc> maps[F::kSize];
  share_by_channel(args, plan, slice, maps, [&](int64_t channel, int64_t group) {
    return map_of(args, load(stats_of<Acc>(args, group)), channel);
  });
  for_each_step(args, stream, [&](auto formula, const auto& at, const auto& raw) {
    write_output<F>(args, formula, at.offset(), raw, [&](int i) { return maps[i]; });
  });
}

// A team to a group, whose `terms` summaries are adjacent. They are merged in double.
template <typename Acc>
__global__ void __launch_bounds__(kBlockThreads)
    merge_summaries_kernel(int64_t first_block, ChannelArguments args, ChannelPlan plan,
                           MeanVariance<Acc>* summaries, int64_t terms) {
  const int64_t group = (first_block + blockIdx.x) * blockDim.y + threadIdx.y;
  const int step_elements = plan.channels_last ? 1 : plan.packing.size;
  const auto moments =
      detail::mean_variance<double>(Team<double>(), 1.0 / plan.group_elements, [&](double pivot) {
        Sums<double> sums;
        for (int64_t i = threadIdx.x; group < plan.groups && i < terms; i += blockDim.x) {
          const double count = slice_length(plan, i % plan.slices) * step_elements;
          const auto summary = load(summaries + group * terms + i);
          const double delta = (summary.pivot - pivot) + summary.correction;
          sums.values = fma(count, delta, sums.values);
          sums.squares = fma(count, fma(delta, delta, double{summary.variance}), sums.squares);
        }
        return sums;
      });
  if (group >= plan.groups || threadIdx.x > 0) return;
  store(stats_of<Acc>(args, group), stats_from<Acc>(args, plan, moments));
}

// A thread to a channel.
template <typename Acc>
__global__ void __launch_bounds__(kBlockThreads)
    given_stats_kernel(int64_t first_block, ChannelArguments args) {
  const int64_t channel = (first_block + blockIdx.x) * blockDim.y + threadIdx.y;
  if (channel >= args.channels) return;
  const Acc mean = scalar_or<Acc>(0, args.reads[GivenMean::slot], channel);
  const Acc variance = scalar_or<Acc>(1, args.reads[GivenVariance::slot], channel);
  store(stats_of<Acc>(args, channel), given_stats<Math<Acc>>(args, mean, variance));
}

template <typename Acc>
__global__ void __launch_bounds__(kBlockThreads)
    running_update_kernel(int64_t first_block, RunningUpdate args) {
  const int64_t channel = (first_block + blockIdx.x) * blockDim.y + threadIdx.y;
  if (channel >= args.channels) return;
  const Running running = updated<Acc>(
      {scalar_or<Acc>(0, args.mean, channel), scalar_or<Acc>(0, args.variance, channel)}, args,
      channel);
  write_scalar(args.mean, channel, static_cast<Acc>(running.mean));
  write_scalar(args.variance, channel, static_cast<Acc>(running.variance));
}

}  // namespace

void channel_forward(const ChannelArguments& args, Runtime& runtime) {
  const ChannelPlan plan = plan_channels(args, /*backward=*/false, device_of(runtime));
  visit_format(plan.packing, [&]<typename F>(F) {
    using Acc = typename F::Acc;
    MeanVariance<Acc>* summaries = nullptr;
    const auto launch_contiguous = [&](Phase phase) {
      launch<contiguous_forward_kernel<F>>(plan.launch, runtime, args, plan, phase, summaries);
    };
    if (plan.fused) return launch_contiguous(Phase::Both);

    if (args.reduction == Reduction::Given) {
      launch<given_stats_kernel<Acc>>(plan_totals(args.channels, 1), runtime, args);
    } else {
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
    launch<channels_last_apply_kernel<F>>(plan_channels_last_apply(plan), runtime, args, plan);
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
