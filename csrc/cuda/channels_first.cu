// Norms over the channels of [samples][channels][positions].
//
// A block takes a few packs of positions, one for each threadIdx.x. Its lanes, one for each
// threadIdx.y, take the channels in turn. Each position also has one thread for its owner, which
// adds up the lanes and keeps its statistics. The second pass finds the block's data in the cache.
#include "core/statistics.h"
#include "core/steps.h"
#include "cuda/channel_plan.h"
#include "cuda/column_sums.cuh"
#include "cuda/cuda_kernels.h"
#include "cuda/launch.cuh"
#include "cuda/stream.cuh"
#include "warpnorm/reduce.cuh"

namespace warpnorm::cuda {
namespace {

using Step = ChannelsFirstNorm;

WARPNORM_DEVICE unsigned thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

// Every `stride`-th channel, from `channel` up to `end`.
struct ChannelWalk {
  int64_t channel, end;
  unsigned stride;
  int64_t offset, offset_stride;  // Of a thread's pack in the full-size operands.

  WARPNORM_DEVICE bool more() const { return channel < end; }
  WARPNORM_DEVICE void next() {
    channel += stride;
    offset += offset_stride;
  }
};

// A thread's channels. One that is past the last position, or only fills up a warp, has none.
template <typename F>
WARPNORM_DEVICE ChannelWalk own_channels(const ChannelsFirstArguments& args,
                                         const ChannelsFirstPlan& plan, int64_t block) {
  const int64_t first = (block * blockDim.x + threadIdx.x) * F::kSize;
  const int64_t sample = plan.positions.divide(first);
  const bool works = sample < args.samples && threadIdx.y < plan.lanes;
  return {.channel = works ? threadIdx.y : args.channels,
          .end = args.channels,
          .stride = static_cast<unsigned>(plan.lanes),
          .offset = first + (sample * (args.channels - 1) + threadIdx.y) * args.positions,
          .offset_stride = plan.lanes * args.positions};
}

// The block's positions, and what its threads exchange about them through shared memory.
template <typename F>
class Positions {
  using Acc = typename F::Acc;
  using Values = typename F::Values;

 public:
  // Rows of shared memory, with a value for each position. Each lane has two rows of sums. They
  // start at an even row, which keeps what follows them aligned for a pair of values.
  enum Row : uint8_t { kRstd, kPivot, kCorrection, kSums = 4 };

  static WARPNORM_DEVICE bool owns_one() { return thread_in_block() < width(); }
  static WARPNORM_DEVICE Acc& owned(unsigned row) {
    return shared_memory<Acc>()[row * width() + thread_in_block()];
  }
  // A row's values for this thread's pack.
  static WARPNORM_DEVICE Values& pack(unsigned row) {
    return shared_memory<Values>()[row * blockDim.x + threadIdx.x];
  }
  // The first byte that the rows leave free.
  static WARPNORM_DEVICE int end() { return (kSums + 2 * blockDim.y) * width() * sizeof(Acc); }

  // Calls visit(row, address) for each saved statistic of the position that this thread owns.
  template <typename Visit>
  static WARPNORM_DEVICE void for_each_saved(const ChannelsFirstArguments& args,
                                             const ChannelsFirstPlan& plan, int64_t block,
                                             Visit&& visit) {
    const int64_t index = block * width() + thread_in_block();
    const int64_t sample = plan.positions.divide(index);
    if (sample >= args.samples) return;
    Acc* saved = static_cast<Acc*>(args.stats) + index +
                 sample * (row_stats_size(args.centered) - 1) * args.positions;
    visit(kRstd, saved);
    if (!args.centered) return;
    visit(kPivot, saved + args.positions);
    visit(kCorrection, saved + 2 * args.positions);
  }

  // Gives each owner the means over all channels of what add(totals, walk, raw) adds at each step.
  // Every thread must call it, and pass a barrier before it calls it again.
  template <typename Steps, typename Add>
  static WARPNORM_DEVICE Totals<Acc> means(const ChannelsFirstArguments& args,
                                           const ChannelsFirstPlan& plan, Steps&& stream, Add add) {
    Totals<Values> batch;
    CompensatedSum<Values> terms, products;
    stream.for_each_in_batches([&](const auto& at, const auto& raw) { add(batch, at, raw); },
                               [&] {
                                 terms.add(batch.terms);
                                 products.add(batch.products);
                                 batch = {};
                               });
    pack(kSums + 2 * threadIdx.y) = terms.total + (batch.terms - terms.error);
    pack(kSums + 2 * threadIdx.y + 1) = products.total + (batch.products - products.error);
    __syncthreads();

    Totals<Acc> totals;
    if (!owns_one()) return totals;
#pragma unroll 1
    for (int first = 0; first < plan.lanes; first += kMinLanes) {
      unrolled<kMinLanes>([&](int i) {
        totals += {owned(kSums + 2 * (first + i)), owned(kSums + 2 * (first + i) + 1)};
      });
    }
    if (!args.centered) totals.terms = 0;
    return totals * args.inverse_channels.as<Acc>();
  }

 private:
  static WARPNORM_DEVICE unsigned width() { return blockDim.x * F::kSize; }
};

// Each channel's weight and bias, adjusted. They wait in shared memory, if the plan finds room.
template <typename F>
class Parameters {
  using Acc = typename F::Acc;

 public:
  struct alignas(2 * sizeof(Acc)) Pair {
    Acc weight, bias;
  };

  // Every thread must call it, and then pass a barrier.
  WARPNORM_DEVICE Parameters(const ChannelsFirstArguments& args, const ChannelsFirstPlan& plan)
      : args_(args), plan_(plan), cache_(shared_memory<Pair>(Positions<F>::end())) {
    const Indices walk{thread_in_block(), plan.caches_parameters ? args.channels : 0,
                       blockDim.x * blockDim.y};
    auto stream = stream_of(walk, [&](const Indices& at) { return read(at.index); });
    stream.for_each([&](const Indices& at, const Pending& raw) { cache_[at.index] = widen(raw); });
  }

  WARPNORM_DEVICE Pair operator[](int64_t channel) const {
    return plan_.caches_parameters ? cache_[channel] : widen(read(channel));
  }

 private:
  struct Pending {
    PendingScalar<Acc> weight, bias;
  };

  WARPNORM_DEVICE Pending read(int64_t channel) const {
    return {{args_.reads[Weight::slot], channel}, {args_.reads[Bias::slot], channel}};
  }
  WARPNORM_DEVICE Pair widen(const Pending& raw) const {
    const Acc weight = raw.weight.value_or(Weight::absent, args_.reads[Weight::slot]);
    return {Weight::adjust<Math<Acc>>(weight, args_),
            raw.bias.value_or(Bias::absent, args_.reads[Bias::slot])};
  }

  const ChannelsFirstArguments& args_;
  const ChannelsFirstPlan& plan_;
  Pair* cache_;
};

// The `at` of core/step.h, for one channel. It gathers that channel's gradients in `sums`. A norm
// with no mean runs the same code with a mean of zero, which changes no value.
template <typename F>
struct ChannelAt {
  using Math = typename F::Math;
  using Values = typename F::Values;
  static constexpr bool kCentered = true;

  typename Parameters<F>::Pair parameters;
  mutable typename F::Acc sums[2] = {};  // The weight's and the bias's.

  WARPNORM_DEVICE Values read(Weight) const { return Math::splat(parameters.weight); }
  WARPNORM_DEVICE Values read(Bias) const { return Math::splat(parameters.bias); }
  WARPNORM_DEVICE void gradient(Weight, const Values& term, const Values& factor) const {
    unrolled<F::kSize>([&](int i) { sums[0] = fma(term[i], factor[i], sums[0]); });
  }
  WARPNORM_DEVICE void gradient(Bias, const Values& term) const {
    unrolled<F::kSize>([&](int i) { sums[1] += term[i]; });
  }
};

template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(channels_first_threads(F::kSize),
                                  kBackwardThreads / channels_first_threads(F::kSize))
    channels_first_forward_kernel(int64_t first_block, ChannelsFirstArguments args,
                                  ChannelsFirstPlan plan) {
  using M = typename F::Math;
  using P = Positions<F>;
  const int64_t block = first_block + blockIdx.x;
  const ChannelWalk walk = own_channels<F>(args, plan, block);
  const Array& input = args.reads[kInput];
  const auto read = [&](const ChannelWalk& at) { return F::read(input, at.offset); };
  const Parameters<F> parameters(args, plan);

  Statistics<typename F::Values> stats;
  Acc own_pivot = 0;
#pragma unroll 1
  for (int pass = 1;; ++pass) {
    const auto means = P::means(args, plan, stream_of(walk, read),
                                [&](auto& totals, const auto&, const auto& raw) {
                                  const auto d = F::widen(raw, input.dtype) - stats.pivot;
                                  totals.template add<M>(d, d);
                                });
    const auto moments = Moments<Acc>::from_means(means.terms, means.products);
    // A position that repeats only to keep the others company gets the same bits again.
    const bool repeat = pass < kMaxPasses && moments.cancelled();
    if (repeat) own_pivot += moments.correction;
    if (P::owns_one()) {
      P::owned(P::kRstd) = rsqrt(denominator<Acc>(moments.variance, args));
      P::owned(P::kPivot) = own_pivot;
      P::owned(P::kCorrection) = moments.correction;
    }
    const bool again = __syncthreads_or(repeat);
    stats.pivot = P::pack(P::kPivot);
    if (!again) break;
  }

  auto stream = stream_of(walk, read);
  stats.rstd = P::pack(P::kRstd);
  stats.correction = P::pack(P::kCorrection);
  if (args.stats && P::owns_one()) {
    P::for_each_saved(args, plan, block, [](int row, Acc* saved) { store(saved, P::owned(row)); });
  }
  stream.for_each([&](const ChannelWalk& at, const auto& raw) {
    const auto xhat = normalise<M, true>(F::widen(raw, input.dtype), stats);
    write_values<F>(args.writes[kOutput], at.offset,
                    Step::finish(ChannelAt<F>{parameters[at.channel]}, xhat));
  });
}

// Adds up two values over a lane, with the shuffles of one. Even threads get the total of the
// first, and odd ones of the second. Every thread of the warp must call it.
template <typename Acc>
WARPNORM_DEVICE Acc lane_total(const Acc (&values)[2]) {
  const bool odd = threadIdx.x % 2;
  __syncwarp();  // Or the compiler adds a copy of each shuffle for a diverged warp.
  Acc total = (odd ? values[1] : values[0]) +
              __shfl_xor_sync(detail::kAllLanes, odd ? values[0] : values[1], 1);
#pragma unroll
  for (unsigned distance = 2; distance < kWarp; distance *= 2) {
    const Acc other = __shfl_xor_sync(detail::kAllLanes, total, distance);
    if (distance < blockDim.x) total += other;
  }
  return total;
}

// Each block leaves a row of partial sums for each gradient in `sets`.
template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(channels_first_threads(F::kSize), 1)
    channels_first_backward_kernel(int64_t first_block, ChannelsFirstArguments args,
                                   ChannelsFirstPlan plan, GradientSets sets, Acc* partials) {
  using M = typename F::Math;
  using P = Positions<F>;
  using Values = typename F::Values;
  const int64_t block = first_block + blockIdx.x;
  ChannelWalk walk = own_channels<F>(args, plan, block);
  struct Packs {
    typename F::Raw input, grad_output;
  };
  const auto read = [&](const ChannelWalk& at) {
    return Packs{F::read(args.reads[kInput], at.offset),
                 F::read(args.reads[kGradOutput], at.offset)};
  };

  auto stream = stream_of(walk, read);
  Acc own[row_stats_size(true)] = {};
  if (P::owns_one()) {
    P::for_each_saved(args, plan, block, [&](int row, Acc* saved) { own[row] = load(saved); });
  }
  const Parameters<F> parameters(args, plan);
  if (P::owns_one()) unrolled<row_stats_size(true)>([&](int row) { P::owned(row) = own[row]; });
  __syncthreads();
  const Statistics<Values> stats{P::pack(P::kRstd), P::pack(P::kPivot), P::pack(P::kCorrection)};

  struct Terms {
    Values g, xhat;
  };
  const auto terms_at = [&](const ChannelAt<F>& at, const Packs& raw) {
    const auto xhat = normalise<M, true>(F::widen(raw.input, args.reads[kInput].dtype), stats);
    const auto grad = F::widen(raw.grad_output, args.reads[kGradOutput].dtype);
    return Terms{Step::finish_backward(at, xhat, grad), xhat};
  };
  const auto own_means = P::means(args, plan, stream, [&](auto& totals, const auto& at, auto& raw) {
    const Terms terms = terms_at({parameters[at.channel]}, raw);
    totals.template add<M>(terms.g, terms.xhat);
  });
  if (P::owns_one()) {  // They replace the first lane's sums, which only the owner reads.
    P::owned(P::kSums) = own_means.terms;
    P::owned(P::kSums + 1) = unless_floored<Acc>(own_means.products, own[P::kRstd], args);
  }
  __syncthreads();
  const Totals<Values> means{P::pack(P::kSums), P::pack(P::kSums + 1)};

  // A lane's first two threads write its totals, even one that has no positions and so no channels.
  const int set = threadIdx.x == 0 ? sets.of[Weight::slot] : sets.of[Bias::slot];
  const bool writes_totals = threadIdx.x < 2 && set >= 0 && threadIdx.y < plan.lanes;
  const int64_t ahead = walk.channel - threadIdx.y;  // Of the lane's own channel.
  const int64_t totals_end = writes_totals ? args.channels + ahead : 0;
  Acc* own_partials = partials + ((set * plan.launch.blocks + block) * args.channels - ahead);
  // Every thread takes as many steps as the first lane, to keep its warp's shuffles company.
  walk.end = walk.channel + plan.steps * plan.lanes;
  const auto is_real = [&](const ChannelWalk& at) { return at.channel < args.channels; };
  const auto read_real = [&](const ChannelWalk& at) { return is_real(at) ? read(at) : Packs{}; };
  stream_of(walk, read_real).for_each([&](const ChannelWalk& place, const Packs& raw) {
    ChannelAt<F> at{};
    if (is_real(place)) {
      at.parameters = parameters[place.channel];
      const Terms terms = terms_at(at, raw);
      if (args.writes[kInput].data) {
        write_values<F>(args.writes[kInput], place.offset,
                        project<M>(terms.g, terms.xhat, means) * stats.rstd);
      }
    }
    if (sets.count == 0) return;
    const Acc total = lane_total(at.sums);
    if (place.channel < totals_end) store(own_partials + place.channel, total);
  });
}

}  // namespace

void channels_first_forward(const ChannelsFirstArguments& args, Runtime& runtime) {
  const ChannelsFirstPlan plan = plan_channels_first(args, device_of(runtime));
  visit_format(plan.packing, [&]<typename F>(F) {
    launch<channels_first_forward_kernel<F>>(plan.launch, runtime, args, plan);
  });
}

void channels_first_backward(const ChannelsFirstArguments& args, Runtime& runtime) {
  const ChannelsFirstPlan plan = plan_channels_first(args, device_of(runtime));
  const GradientSets sets = gradient_sets(args);
  const int64_t blocks = plan.launch.blocks;
  visit_format(plan.packing, [&]<typename F>(F) {
    auto* partials = scratch<typename F::Acc>(runtime, sets.count * blocks * args.channels);
    launch<channels_first_backward_kernel<F>>(plan.launch, runtime, args, plan, sets, partials);
    finish_column_sums(args, sets, partials, blocks, args.channels, runtime);
  });
}

}  // namespace warpnorm::cuda
