// output = activation(xhat * weight + bias), for group, instance, batch and weight norm.
//
// Three steps: summarise each slice, merge the summaries of each group, and apply. When one team
// has a whole planar group, one kernel does all three and reads the group again from cache.
#include "core/moments.h"
#include "cuda/channels.cuh"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "warpnorm/reduce.cuh"

namespace warpnorm::cuda {
namespace {

// T is the type that the moments were found in.
template <typename Acc, typename T>
WARPNORM_DEVICE GroupStats<Acc> stats_from(const ChannelForward& args, const ChannelPlan& plan,
                                           const MeanVariance<T>& moments) {
  if (args.reduction == Reduction::Length) {
    const T mean_square = fma(moments.mean(), moments.mean(), moments.variance);
    const T rstd = rsqrt(mean_square) * rsqrt(static_cast<T>(plan.group_elements));
    return {static_cast<Acc>(rstd), 0, 0, static_cast<Acc>(mean_square)};
  }
  const auto pivot = static_cast<Acc>(moments.pivot);
  return {static_cast<Acc>(rsqrt(moments.variance + static_cast<T>(args.eps))), pivot,
          static_cast<Acc>((moments.pivot - pivot) + moments.correction),
          static_cast<Acc>(moments.variance)};
}

// A team to a slice of a group.
template <typename F>
__global__ void __launch_bounds__(kPlanarThreads, kForwardThreads / kPlanarThreads)
    planar_forward_kernel(int64_t first_block, ChannelForward args, ChannelPlan plan, Phase phase,
                          Summary* summaries) {
  using Acc = typename F::Acc;
  const int64_t block = first_block + blockIdx.x;
  const PlanarSlice slice(plan, phase == Phase::Apply ? reversed(plan, block) : block);
  const PlanarWalk<F::kSize> walk(plan, slice);
  const auto read = [&](int64_t offset) { return F::read(args.input, offset); };

  MeanVariance<Acc> moments;
  const int count = slice.length * F::kSize;
  if (phase != Phase::Apply) {
    moments = block_mean_variance(count, shared_memory<Acc>(), [&](Acc pivot) {
      Sums<Acc> total;
      stream(walk, read, [&](const auto&, const auto& raw) {
        const auto x = F::widen(raw, args.input.dtype);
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
    if (threadIdx.x > 0) return;
    const double n = count, mean = static_cast<double>(moments.pivot) + moments.correction;
    return store(summaries + slice.index, Summary{n, mean, n * moments.variance});
  }

  GroupStats<Acc>* saved = stats_of<Acc>(args, slice.series);
  const auto stats = phase == Phase::Both ? stats_from<Acc>(args, plan, moments) : load(saved);
  if (phase == Phase::Both && threadIdx.x == 0) store(saved, stats);

  const int64_t first_channel = slice.series * plan.series_channels % args.channels;
  Affine<Acc> affine = affine_of(args, stats, first_channel);
  stream(walk, read, [&](const auto& at, const auto& raw) {
    if (plan.series_channels > 1) affine = affine_of(args, stats, first_channel + at.run());
    auto y = F::widen(raw, args.input.dtype);
    unrolled<F::kSize>([&](int i) { y[i] = affine(y[i]); });
    activate<FusedActivations>(args.activation, y);
    write_values<F>(args.output, at.offset(), y);
  });
}

// A block to a slice of some channels. Among so many channels one would nearly always ask for a
// second pass, so each thread uses Welford's update, about the first values that it sees.
template <typename F>
__global__ void __launch_bounds__(kBlockThreads, kForwardThreads / kBlockThreads)
    interleaved_summary_kernel(int64_t first_block, ChannelForward args, ChannelPlan plan,
                               Summary* summaries) {
  using Acc = typename F::Acc;
  const InterleavedSlice<F::kSize> slice(plan, first_block + blockIdx.x);
  const InterleavedWalk walk(args, plan, slice);
  const auto read = [&](int64_t offset) { return F::read(args.input, offset); };

  typename F::Values pivots{}, means{}, squares{};
  if (walk.more()) pivots = F::widen(read(walk.offset()), args.input.dtype);
  Acc seen = 0;
  stream(walk, read, [&](const auto&, const auto& raw) {
    const auto x = F::widen(raw, args.input.dtype);
    const Acc share = Math<Acc>::reciprocal(++seen), rest = 1 - share;
    unrolled<F::kSize>([&](int i) {
      const Acc delta = (x[i] - pivots[i]) - means[i];
      means[i] = fma(delta, share, means[i]);
      squares[i] = fma(delta * rest, delta, squares[i]);
    });
  });

  enum { kPivot, kMean, kSquares };
  Stage<F>::put(kPivot, pivots);
  Stage<F>::put(kMean, means);
  Stage<F>::put(kSquares, squares);
  __syncthreads();

  const int height = blockDim.y, lanes = slice.length < height ? slice.length : height;
  const int steps = slice.length / height, longer = slice.length % height;
  slice.for_each_partial(args, plan, [&](int channel, int64_t index) {
    const auto staged = [&](int value, int y) { return Stage<F>::get(value, y, channel); };
    const auto count = [&](int y) { return static_cast<Acc>(steps + (y < longer)); };
    const Acc pivot = staged(kPivot, 0) + staged(kMean, 0);
    const auto mean = [&](int y) { return (staged(kPivot, y) - pivot) + staged(kMean, y); };

    Acc correction = 0;
#pragma unroll 2
    for (int y = 0; y < lanes; ++y) correction = fma(count(y), mean(y), correction);
    correction /= slice.length;
    Acc total = 0;
#pragma unroll 2
    for (int y = 0; y < lanes; ++y) {
      const Acc delta = mean(y) - correction;
      total += fma(count(y) * delta, delta, staged(kSquares, y));
    }
    store(summaries + index,
          Summary{static_cast<double>(slice.length), static_cast<double>(pivot) + correction,
                  detail::nan_if_infinite(total)});
  });
}

template <typename F>
__global__ void __launch_bounds__(kBlockThreads, kForwardThreads / kBlockThreads)
    interleaved_apply_kernel(int64_t first_block, ChannelForward args, ChannelPlan plan) {
  using Acc = typename F::Acc;
  const InterleavedSlice<F::kSize> slice(plan, reversed(plan, first_block + blockIdx.x));
  const InterleavedWalk walk(args, plan, slice);
  if (!walk.more()) return;

  Affine<Acc> affines[F::kSize];
  slice.for_each_group(args, plan, [&](int i, int64_t group) {
    affines[i] = affine_of(args, load(stats_of<Acc>(args, group)), slice.channel() + i);
  });
  const auto read = [&](int64_t offset) { return F::read(args.input, offset); };
  stream(walk, read, [&](const auto& at, const auto& raw) {
    auto y = F::widen(raw, args.input.dtype);
    unrolled<F::kSize>([&](int i) { y[i] = affines[i](y[i]); });
    activate<FusedActivations>(args.activation, y);
    write_values<F>(args.output, at.offset(), y);
  });
}

// A team to a group, whose `terms` summaries are adjacent.
template <typename Acc>
__global__ void __launch_bounds__(kBlockThreads)
    merge_summaries_kernel(int64_t first_block, ChannelForward args, ChannelPlan plan,
                           Summary* summaries, int64_t terms) {
  const int64_t group = (first_block + blockIdx.x) * blockDim.y + threadIdx.y;
  Summary own;
  MeanVariance<double> moments;
  if (group < plan.groups) {
    summaries += group * terms;
    moments.pivot = load(summaries).mean;
    for (int64_t i = threadIdx.x; i < terms; i += blockDim.x) own.merge(load(summaries + i));
  }
  double* scratch = shared_memory<double>();
  const double count = plan.group_elements;
  moments.correction = block_sum(own.count * (own.mean - moments.pivot), scratch) / count;
  const double delta = moments.center(own.mean);
  moments.variance = block_sum(fma(own.count * delta, delta, own.squares), scratch) / count;
  if (group >= plan.groups || threadIdx.x > 0) return;
  // One slice's mean may be far from the group's. The saved pivot must be near it.
  const double mean = moments.mean();
  moments = {mean, -moments.center(mean), moments.variance};
  store(stats_of<Acc>(args, group), stats_from<Acc>(args, plan, moments));
}

// A thread to a channel.
template <typename Acc>
__global__ void __launch_bounds__(kBlockThreads)
    given_stats_kernel(int64_t first_block, ChannelForward args, ChannelPlan plan) {
  const int64_t channel = (first_block + blockIdx.x) * blockDim.y + threadIdx.y;
  if (channel >= args.channels) return;
  const MeanVariance<Acc> moments{scalar_or<Acc>(0, args.mean, channel), 0,
                                  scalar_or<Acc>(1, args.variance, channel)};
  store(stats_of<Acc>(args, channel), stats_from<Acc>(args, plan, moments));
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

void channel_forward(const ChannelForward& args, Runtime& runtime) {
  const ChannelPlan plan = plan_channel_forward(args, device_of(runtime));
  visit_format(plan.packing, [&]<typename F>(F) {
    using Acc = typename F::Acc;
    Summary* summaries = nullptr;
    const auto launch_planar = [&](Phase phase) {
      launch<planar_forward_kernel<F>>(plan.launch, runtime, args, plan, phase, summaries);
    };
    if (plan.fused) return launch_planar(Phase::Both);

    if (args.reduction == Reduction::Given) {
      launch<given_stats_kernel<Acc>>(plan_totals(args.channels, 1), runtime, args, plan);
    } else {
      summaries = scratch<Summary>(runtime, plan.series * plan.slices);
      if (plan.interleaved) {
        launch<interleaved_summary_kernel<F>>(plan.launch, runtime, args, plan, summaries);
      } else {
        launch_planar(Phase::Reduce);
      }
      const int64_t terms = plan.series / plan.groups * plan.slices;
      launch<merge_summaries_kernel<Acc>>(plan_totals(plan.groups, terms), runtime, args, plan,
                                          summaries, terms);
    }
    if (!plan.interleaved) return launch_planar(Phase::Apply);
    Launch unstaged = plan.launch;
    unstaged.shared_bytes = 0;
    launch<interleaved_apply_kernel<F>>(unstaged, runtime, args, plan);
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
