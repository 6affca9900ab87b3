// Norms over the channels of [samples][channels][positions].
//
// A thread keeps one pack of positions, and each warp of a block takes every kLanes-th channel of
// the same 32 packs. So the order of a position's sums depends on the number of channels alone. The
// second pass finds the block's data in the L2 cache.
#include "core/statistics.h"
#include "core/steps.h"
#include "cuda/column_sums.cuh"
#include "cuda/cuda_kernels.h"
#include "cuda/launch.cuh"
#include "cuda/stream.cuh"
#include "warpnorm/reduce.cuh"

namespace warpnorm::cuda {
namespace {

using Step = ChannelsFirstNorm;

constexpr int kLanes = kBlockThreads / kWarp;

// A thread's channels. One past the last position reads the last again, and writes nothing.
template <typename F>
class ChannelWalk {
 public:
  WARPNORM_DEVICE ChannelWalk(const ChannelsFirstArguments& args, int64_t block) : args_(args) {
    const int64_t count = args.samples * args.positions;
    const int64_t wanted = (block * kWarp + threadIdx.x) * F::kSize;
    writes = wanted < count;
    const int64_t first = writes ? wanted : count - F::kSize, sample = first / args.positions;
    const int64_t position = first - sample * args.positions;
    stats_offset = sample * row_stats_size(args.centered) * args.positions + position;
    offset_ = (sample * args.channels + channel) * args.positions + position;
  }

  WARPNORM_DEVICE bool more() const { return channel < args_.channels; }
  WARPNORM_DEVICE int64_t offset() const { return offset_; }
  WARPNORM_DEVICE void next() {
    channel += kLanes;
    offset_ += kLanes * args_.positions;
  }

  bool writes;
  int64_t stats_offset, channel = threadIdx.y;

 private:
  const ChannelsFirstArguments& args_;
  int64_t offset_;
};

// The `at` of core/step.h, for one channel. It gathers that channel's gradients in `sums`.
template <typename F, bool Centered>
struct ChannelAt {
  using Math = typename F::Math;
  using Acc = typename F::Acc;
  using Values = typename F::Values;
  static constexpr bool kCentered = Centered;

  const ChannelsFirstArguments& args;
  int64_t channel;
  mutable Acc sums[kGradients] = {};

  template <typename Operand>
  WARPNORM_DEVICE Values read(Operand) const {
    const Acc stored = scalar_or<Acc>(Operand::absent, args.reads[Operand::slot], channel);
    return Math::splat(Operand::template adjust<cuda::Math<Acc>>(stored, args));
  }
  template <typename Operand, typename... Factor>
  WARPNORM_DEVICE void gradient(Operand, const Values& term, const Factor&... factor) const {
    const Values shares = (term * ... * factor);
    unrolled<F::kSize>([&](int i) { sums[Operand::slot] += shares[i]; });
  }
  WARPNORM_DEVICE Values round_to_half(const Values& x) const {
    return F::widen(F::narrow(x, args.types.narrowest), args.types.narrowest);
  }
};

// The means over all channels of what add(totals, walk, raw) adds. Every thread must call it.
template <typename F, typename Read, typename Add, typename Values = typename F::Values>
WARPNORM_DEVICE Totals<Values> find_means(const ChannelsFirstArguments& args,
                                          const ChannelWalk<F>& walk, Read read, Add add) {
  Totals<Values> batch;
  CompensatedSum<Values> terms, products;
  const auto flush = [&] {
    terms.add(batch.terms);
    products.add(batch.products);
    batch = {};
  };
  Stream(walk, read)
      .for_each_in_batches([&](const auto& place, const auto& raw) { add(batch, place, raw); },
                           flush);
  flush();

  auto* staged = shared_memory<Values>() + threadIdx.x;  // [lane][terms or products][thread]
  __syncthreads();                                       // Every thread has read the last pass's.
  staged[2 * threadIdx.y * kWarp] = terms.total;
  staged[(2 * threadIdx.y + 1) * kWarp] = products.total;
  __syncthreads();
#pragma unroll 2
  for (int lane = 0; lane < kLanes; ++lane) {
    batch += {staged[2 * lane * kWarp], staged[(2 * lane + 1) * kWarp]};
  }
  if (!args.centered) batch.terms = {};
  return batch * F::Math::splat(args.inverse_channels.as<typename F::Acc>());
}

// Calls visit(saved, values) for each saved statistic of a thread's positions.
template <typename F, typename Visit>
WARPNORM_DEVICE void for_each_statistic(const ChannelsFirstArguments& args,
                                        const ChannelWalk<F>& walk,
                                        Statistics<typename F::Values>& stats, Visit&& visit) {
  const auto each = [&](int index, typename F::Values& values) {
    auto* saved = static_cast<typename F::Acc*>(args.stats) + walk.stats_offset;
    unrolled<F::kSize>([&](int i) { visit(saved + index * args.positions + i, values[i]); });
  };
  each(0, stats.rstd);
  if (!args.centered) return;
  each(1, stats.pivot);
  each(2, stats.correction);
}

// A norm with no mean runs the same code with a mean of zero, which changes no value.
template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBlockThreads, 1)
    channels_first_forward_kernel(int64_t first_block, ChannelsFirstArguments args) {
  using M = typename F::Math;
  const ChannelWalk<F> walk(args, first_block + blockIdx.x);
  const Array& input = args.reads[kInput];
  const auto read = [&](int64_t offset) { return F::read(input, offset); };

  Statistics<typename F::Values> stats;
#pragma unroll 1
  for (int pass = 1;; ++pass) {
    const auto means =
        find_means(args, walk, read, [&](auto& totals, const auto&, const auto& raw) {
          const auto d = F::widen(raw, input.dtype) - stats.pivot;
          totals.template add<M>(d, d);
        });
    bool repeat = false;
    unrolled<F::kSize>([&](int i) {
      const auto moments = Moments<Acc>::from_means(means.terms[i], means.products[i]);
      stats.rstd[i] = rsqrt(denominator<Acc>(moments.variance, args));
      stats.correction[i] = moments.correction;
      if (pass == kMaxPasses || !moments.cancelled()) return;
      stats.pivot[i] += moments.correction;
      repeat = true;
    });
    if (!__syncthreads_or(repeat)) break;
  }
  if (!walk.writes) return;

  if (args.stats && threadIdx.y == 0) {
    for_each_statistic(args, walk, stats, [](Acc* saved, Acc value) { store(saved, value); });
  }
  Stream(walk, read).for_each([&](const auto& place, const auto& raw) {
    const auto xhat = normalise<M, true>(F::widen(raw, input.dtype), stats);
    write_values<F>(args.writes[kOutput], place.offset(),
                    Step::finish(ChannelAt<F, true>{args, place.channel}, xhat));
  });
}

// Each block leaves a row of partial sums for each gradient in `sets`.
template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBlockThreads, 1)
    channels_first_backward_kernel(int64_t first_block, ChannelsFirstArguments args,
                                   GradientSets sets, int64_t blocks, Acc* partials) {
  using M = typename F::Math;
  using Values = typename F::Values;
  const int64_t block = first_block + blockIdx.x;
  const ChannelWalk<F> walk(args, block);
  const auto read = BackwardPacks<F>::reader(args);

  Statistics<Values> stats;
  for_each_statistic(args, walk, stats, [](Acc* saved, Acc& value) { value = load(saved); });
  struct Terms {
    Values g, xhat;
  };
  const auto terms_at = [&](const ChannelAt<F, true>& at, const BackwardPacks<F>& raw) {
    const auto xhat = normalise<M, true>(F::widen(raw.input, args.reads[kInput].dtype), stats);
    const auto grad = F::widen(raw.grad_output, args.reads[kGradOutput].dtype);
    return Terms{Step::finish_backward(at, xhat, grad), xhat};
  };

  auto means = find_means(args, walk, read, [&](auto& totals, const auto& place, auto& raw) {
    const Terms terms = terms_at({args, place.channel}, raw);
    totals.template add<M>(terms.g, terms.xhat);
  });
  unrolled<F::kSize>([&](int i) {
    means.products[i] = unless_floored<Acc>(means.products[i], stats.rstd[i], args);
  });

  Stream(walk, read).for_each([&](const auto& place, const auto& raw) {
    const ChannelAt<F, true> at{args, place.channel};
    const Terms terms = terms_at(at, raw);
    if (walk.writes && args.writes[kInput].data) {
      write_values<F>(args.writes[kInput], place.offset(),
                      project<M>(terms.g, terms.xhat, means) * stats.rstd);
    }
    for_each_shared_gradient(Step::Operands{}, sets, [&](int slot, int set) {
      const Acc total = warp_sum(walk.writes ? at.sums[slot] : 0);
      if (threadIdx.x > 0) return;
      store(partials + (set * blocks + block) * args.channels + place.channel, total);
    });
  });
}

// Calls run(format, launch).
template <typename Run>
void with_plan(const ChannelsFirstArguments& args, Run run) {
  const Packing packing = widest_packing(args, args.positions, /*columns_too=*/false);
  visit_format(packing, [&]<typename F>(F format) {
    run(format, Launch{ceil_div(args.samples * args.positions, kWarp * F::kSize), kWarp, kLanes,
                       2 * kBlockThreads * int{sizeof(typename F::Values)}});
  });
}

}  // namespace

void channels_first_forward(const ChannelsFirstArguments& args, Runtime& runtime) {
  with_plan(args, [&]<typename F>(F, const Launch& shape) {
    launch<channels_first_forward_kernel<F>>(shape, runtime, args);
  });
}

void channels_first_backward(const ChannelsFirstArguments& args, Runtime& runtime) {
  const GradientSets sets = gradient_sets(args);
  with_plan(args, [&]<typename F>(F, const Launch& shape) {
    auto* partials = scratch<typename F::Acc>(runtime, sets.count * shape.blocks * args.channels);
    launch<channels_first_backward_kernel<F>>(shape, runtime, args, sets, shape.blocks, partials);
    finish_column_sums(args, sets, partials, shape.blocks, args.channels, runtime);
  });
}

}  // namespace warpnorm::cuda
