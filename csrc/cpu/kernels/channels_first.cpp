// Norms over the channels of [samples][channels][positions]. Each lane of a vector is a position,
// so nothing is summed across lanes. A task is a strip of one sample's positions: it is read from
// memory once, a band of channels at a time, and once more from cache.
#include <array>

#include "core/statistics.h"
#include "core/steps.h"
#include "cpu/kernels/column_sums.h"
#include "cpu/kernels/cpu_kernels.h"
#include "cpu/kernels/sums.h"

namespace warpnorm::cpu::WARPNORM_ISA {
namespace {

using Step = ChannelsFirstNorm;

// Long enough to stream from memory, and short enough that all its channels stay in cache.
constexpr int64_t kShortestStrip = 64, kLongestStrip = 512, kStripElements = 32768;
// Channels that share one update of the sums: no more than the L1 cache has ways.
constexpr int64_t kBand = 8;

struct Strip {
  int64_t offset, stats_offset, length;
};

struct Strips {
  const ChannelsFirstArguments& args;
  int64_t length = std::clamp(kStripElements / args.channels / kShortestStrip * kShortestStrip,
                              kShortestStrip, kLongestStrip);
  int64_t per_sample = ceil_div(args.positions, length);
  int64_t count = args.samples * per_sample;
  int64_t elements = args.channels * std::min(length, args.positions);

  Strip operator[](int64_t index) const {
    const int64_t sample = index / per_sample, first = index % per_sample * length;
    return {sample * args.channels * args.positions + first,
            sample * row_stats_size(args.centered) * args.positions + first,
            std::min(length, args.positions - first)};
  }
};

// The `at` of core/step.h, for one channel. It gathers that channel's gradients in `sums`.
template <typename T, bool Centered>
struct ChannelAt {
  using Math = VectorMath<AccOf<T>>;
  using V = Vec<AccOf<T>>;
  static constexpr bool kCentered = Centered;

  const ChannelsFirstArguments& args;
  V columns[kOperands];
  mutable V sums[kGradients] = {};

  ChannelAt(const ChannelsFirstArguments& args, int64_t channel) : args(args) {
    Step::Operands::for_each([&]<typename Operand>(Operand) {
      if constexpr (Operand::extent == Extent::Column) {
        const typename Span<T>::Parameter values(args.reads[Operand::slot]);
        columns[Operand::slot] =
            values ? Operand::template adjust<Math>(splat(values.load(channel, Part{1})[0]), args)
                   : Math::splat(Operand::absent);
      }
    });
  }

  template <typename Operand>
  V read(Operand /*operand*/) const {
    return columns[Operand::slot];
  }
  template <typename Operand>
  void gradient(Operand /*operand*/, V term, auto... factor) const {
    sums[Operand::slot] += (term * ... * factor);
  }
  V round_to_half(V x) const { return Span<T>::round_to_half(x); }
};

// A value for each vector of a strip.
template <typename Acc, typename Value>
struct PerVector {
  Value values[kLongestStrip / kLanes<Acc>];

  Value& operator[](int64_t i) { return values[static_cast<uint64_t>(i) / kLanes<Acc>]; }
};

// The means over the channels of the Terms that bind(first, count)(c, i, lanes) gives for channel
// first + c of a band.
template <typename Acc>
void find_means(const ChannelsFirstArguments& args, Strip strip,
                PerVector<Acc, Totals<Vec<Acc>>>& means, const auto& bind) {
  using V = Vec<Acc>;
  PerVector<Acc, CompensatedSum<V>> terms, products;
  for (int64_t first = 0; first < args.channels; first += kBand) {
    const int64_t count = std::min(kBand, args.channels - first);
    const auto f = bind(first, count);
    sweep<Acc>(strip.length, [&](int64_t i, auto lanes) {
      Totals<V> band;
      for (int64_t c = 0; c < count; ++c) add(band, f(c, i, lanes));
      terms[i].add(band.terms);
      products[i].add(band.products);
    });
  }
  for (int64_t i = 0; i < strip.length; i += kLanes<Acc>) {
    means[i] = Totals<V>{terms[i].total, products[i].total} * args.inverse_channels.as<Acc>();
  }
}

template <typename T, bool Centered>
WARPNORM_KERNEL void forward(const ChannelsFirstArguments& shared, Strip strip) {
  using Acc = AccOf<T>;
  using V = Vec<Acc>;
  const ChannelsFirstArguments args = shared;  // A local copy is known not to alias the output.
  const int64_t stride = args.positions;
  const Span<T> input(args.reads[kInput], strip.offset), output(args.writes[kOutput], strip.offset);

  PerVector<Acc, Statistics<V>> stats;
  PerVector<Acc, Totals<V>> means;
  const auto moments_at = [&](int64_t i) {
    return Moments<V>::from_means(Centered ? means[i].terms : V{}, means[i].products);
  };
  for (int pass = 1;; ++pass) {
    find_means<Acc>(args, strip, means, [&](int64_t first, int64_t /*count*/) {
      return [&, first](int64_t c, int64_t i, auto lanes) {
        input.prefetch((first + c + kBand) * stride + i);
        const V x = input.load((first + c) * stride + i, lanes);
        const V d = Centered ? x - stats[i].pivot : x;
        return Terms<V>{d, d};
      };
    });
    bool repeat = false;
    for (int64_t i = 0; Centered && pass < kMaxPasses && i < strip.length; i += kLanes<Acc>) {
      const auto moments = moments_at(i);
      stats[i].pivot = moments.cancelled() ? stats[i].pivot + moments.correction : stats[i].pivot;
      repeat |= any(moments.cancelled());
    }
    if (!repeat) break;
  }

  const Span<Acc> saved(args.stats ? static_cast<Acc*>(args.stats) + strip.stats_offset : nullptr);
  sweep<Acc>(strip.length, [&](int64_t i, auto lanes) {
    const auto moments = moments_at(i);
    stats[i].correction = moments.correction;
    stats[i].rstd = inverse_sqrt(denominator<Acc>(moments.variance, args));
    if (saved) saved.store(i, stats[i].rstd, lanes);
    if (saved && Centered) {
      saved.store(stride + i, stats[i].pivot, lanes);
      saved.store(2 * stride + i, stats[i].correction, lanes);
    }
  });

  for (int64_t c = 0; c < args.channels; ++c) {
    const ChannelAt<T, Centered> at(args, c);
    sweep<Acc>(strip.length, [&](int64_t i, auto lanes) {
      input.prefetch((c + 2) * stride + i);
      output.prefetch((c + 2) * stride + i);
      const V xhat =
          normalise<VectorMath<Acc>, Centered>(input.load(c * stride + i, lanes), stats[i]);
      output.store(c * stride + i, Step::finish(at, xhat), lanes);
    });
  }
}

template <typename T, bool Centered>
WARPNORM_KERNEL void backward(const ChannelsFirstArguments& shared, Strip strip,
                              AccOf<T>* const (&sums)[kGradients]) {
  using Acc = AccOf<T>;
  using M = VectorMath<Acc>;
  using V = Vec<Acc>;
  using At = ChannelAt<T, Centered>;
  const ChannelsFirstArguments args = shared;
  const int64_t stride = args.positions;
  const Span<T> input(args.reads[kInput], strip.offset);
  const Span<T> grad_output(args.reads[kGradOutput], strip.offset);
  const Span<T> grad_input(args.writes[kInput], strip.offset);

  PerVector<Acc, Statistics<V>> stats;
  const Span<Acc> saved(static_cast<Acc*>(args.stats) + strip.stats_offset);
  sweep<Acc>(strip.length, [&](int64_t i, auto lanes) {
    stats[i].rstd = saved.load(i, lanes);
    if (!Centered) return;
    stats[i].pivot = saved.load(stride + i, lanes);
    stats[i].correction = saved.load(2 * stride + i, lanes);
  });
  // g and xhat. Lanes past the strip's end read zeros for everything, and so report nothing.
  const auto terms_at = [&](const At& at, int64_t c, int64_t i, auto lanes, int64_t ahead) {
    input.prefetch((c + ahead) * stride + i);
    grad_output.prefetch((c + ahead) * stride + i);
    const V xhat = normalise<M, Centered>(input.load(c * stride + i, lanes), stats[i]);
    return Terms<V>{Step::finish_backward(at, xhat, grad_output.load(c * stride + i, lanes)), xhat};
  };

  PerVector<Acc, Totals<V>> means;
  find_means<Acc>(args, strip, means, [&](int64_t first, int64_t count) {
    const auto ats = [&]<int... C>(std::integer_sequence<int, C...>) {
      return std::array{At(args, first + std::min<int64_t>(C, count - 1))...};
    }(std::make_integer_sequence<int, kBand>());
    return [&, ats, first](int64_t c, int64_t i, auto lanes) {
      return terms_at(At(ats[c]), first + c, i, lanes, kBand);
    };
  });

  for (int64_t i = 0; i < strip.length; i += kLanes<Acc>) {
    means[i].products = unless_floored<Acc>(means[i].products, stats[i].rstd, args);
  }

  for (int64_t c = 0; c < args.channels; ++c) {
    const At at(args, c);
    sweep<Acc>(strip.length, [&](int64_t i, auto lanes) {
      const auto [g, xhat] = terms_at(at, c, i, lanes, 2);
      if (!grad_input) return;
      grad_input.prefetch((c + 2) * stride + i);
      const V grad = project<M, Centered>(g, xhat, means[i]) * stats[i].rstd;
      grad_input.store(c * stride + i, grad, lanes);
    });
    Step::Operands::for_each([&]<typename Operand>(Operand) {
      if (Operand::extent != Extent::Column || !sums[Operand::slot]) return;
      sums[Operand::slot][c] += sum_lanes(at.sums[Operand::slot]);
    });
  }
}

}  // namespace

void channels_first_forward(const ChannelsFirstArguments& args, Runtime& runtime) {
  void (*kernel)(const ChannelsFirstArguments&, Strip) = nullptr;
  visit_storage<Step::kSpecialised>(args.types, [&]<typename T>() {
    kernel = args.centered ? forward<T, true> : forward<T, false>;
  });
  const Strips strips{args};
  parallel_for(runtime, strips.count, strips.elements, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) kernel(args, strips[index]);
  });
}

void channels_first_backward(const ChannelsFirstArguments& args, Runtime& runtime) {
  const Strips strips{args};
  const auto blocks = RowBlocks::for_sums(strips.count, strips.elements);
  visit_storage<Step::kSpecialised>(args.types, [&]<typename T>() {
    const auto kernel = args.centered ? backward<T, true> : backward<T, false>;
    ColumnSums<T> totals[kGradients];
    for (int slot = 0; slot < kGradients; ++slot) {
      if (args.writes[slot].extent != Extent::Column) continue;
      totals[slot] = ColumnSums<T>(args.writes[slot], blocks.count, args.channels, runtime);
    }
    parallel_for(runtime, blocks.count, blocks.size * strips.elements,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t block = begin; block < end; ++block) {
                     AccOf<T>* sums[kGradients];
                     for (int slot = 0; slot < kGradients; ++slot) {
                       sums[slot] = totals[slot].start(block, 0, args.channels);
                     }
                     for (int64_t index = blocks.begin(block); index < blocks.end(block); ++index) {
                       kernel(args, strips[index], sums);
                     }
                   }
                 });
    for (const auto& each : totals) each.finish(runtime);
  });
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
