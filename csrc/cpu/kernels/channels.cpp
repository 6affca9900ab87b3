// GroupNorm, InstanceNorm, BatchNorm and WeightNorm, in the phases that tiling.h describes.
#include "core/groups.h"
#include "core/steps.h"
#include "cpu/kernels/cpu_kernels.h"
#include "cpu/kernels/slices.h"

namespace warpnorm::cpu::WARPNORM_ISA {
namespace {

using Step = ChannelNorm;

// For each channel: its ChannelMap, its weight, and its group's rstd and group_means.
enum Coefficient : uint8_t { kPivot, kScale, kShift, kWeight, kRstd, kMeanTerm, kMeanProduct };

// ---- Passes over a slice ----

// Where a slice lies in each operand.
template <typename T>
struct SliceSpans {
  Span<T> reads[kReads], writes[kGradients];

  SliceSpans(const ChannelArguments& args, Slice slice) {
#pragma GCC unroll 16
    for (int slot = 0; slot < kReads; ++slot) reads[slot] = Span<T>(args.reads[slot], slice.offset);
#pragma GCC unroll 8
    for (int slot = 0; slot < kGradients; ++slot) {
      writes[slot] = Span<T>(args.writes[slot], slice.offset);
    }
  }
};

// What one build of the passes knows. With `Alone`, the input is the only Element operand: the
// loops need not ask for others, and are worth unrolling.
template <typename T, typename F, bool Alone>
struct ChannelVariant {
  using Storage = T;
  using Formula = F;
  static constexpr bool kAlone = Alone;
  static constexpr int kTogether = Alone ? 4 : 1;
};

template <typename T>
void visit_variant(const ChannelArguments& args, const auto& f) {
  bool alone = kTuned && !kIsMixed<T>;
  Step::Operands::for_each([&]<typename Operand>(Operand) {
    if (Operand::extent == Extent::Element && !Operand::required) {
      alone &= !args.reads[Operand::slot].data;
    }
  });
  FusedActivations::visit(args.activation, [&]<typename F>(F) {
    alone ? f(ChannelVariant<T, F, (kTuned && !kIsMixed<T>)>{}) : f(ChannelVariant<T, F, false>{});
  });
}

// The `at` of core/step.h. What it reads at element i it also prefetches at `later`.
template <typename Variant, bool Writes, typename Lanes>
struct SliceAt {
  using T = typename Variant::Storage;
  using Math = VectorMath<AccOf<T>>;

  const SliceSpans<T>& spans;
  int64_t i, later;
  Lanes lanes;

  template <typename Operand>
  bool has(Operand /*operand*/) const {
    return !Variant::kAlone && spans.reads[Operand::slot];
  }
  template <typename Operand>
  Vec<AccOf<T>> read(Operand /*operand*/) const {
    spans.reads[Operand::slot].prefetch(later);
    return spans.reads[Operand::slot].load(i, lanes);
  }
  template <typename Operand>
  void gradient(Operand /*operand*/, Vec<AccOf<T>> grad) const {
    if (Writes && spans.writes[Operand::slot]) spans.writes[Operand::slot].store(i, grad, lanes);
  }
};

template <typename Acc>
ChannelMap<Vec<Acc>> map_from(const auto& get) {
  return {get(kPivot), get(kScale), get(kShift)};
}

template <typename T>
WARPNORM_KERNEL void measure(const ChannelArguments& args, const GroupSet<AccOf<T>>& set,
                             Slice slice, int64_t pooled, Table<AccOf<T>> partials) {
  const Span<T> input(args.reads[kInput], slice.offset);
  SliceWalk(args, set, slice).pooling(pooled).measure(partials, input);
}

template <typename Variant, typename T = typename Variant::Storage>
WARPNORM_KERNEL void write_output(const ChannelArguments& args, const GroupSet<AccOf<T>>& set,
                                  Slice slice) {
  const SliceWalk walk(args, set, slice);
  const SliceSpans<T> spans(args, slice);
  walk.template write<Variant::kTogether>(spans.writes[kOutput], [&](auto get) {
    return [&, map = map_from<AccOf<T>>(get)](int64_t i, int64_t later, auto lanes) {
      const SliceAt<Variant, false, decltype(lanes)> at{spans, i, later, lanes};
      const auto z = map.template apply<Math<AccOf<T>>>(at.read(Input{}) - map.pivot);
      return Step::finish(at, typename Variant::Formula{}, z);
    };
  });
}

// Binds coefficients to a function that gives {h, d}, where h is the gradient of the map's result.
template <typename Variant, bool Writes, typename T>
auto gradient_terms(const SliceSpans<T>& spans) {
  return [&spans](auto get) {
    return [&spans, map = map_from<AccOf<T>>(get)](int64_t i, int64_t later, auto lanes) {
      const SliceAt<Variant, Writes, decltype(lanes)> at{spans, i, later, lanes};
      const auto d = at.read(Input{}) - map.pivot;
      const auto z = map.template apply<Math<AccOf<T>>>(d);
      return Terms<Vec<AccOf<T>>>{
          Step::finish_backward(at, typename Variant::Formula{}, z, at.read(GradOutput{})), d};
    };
  };
}

// The other operands' gradients need no means, and so are written here.
template <typename Variant, typename T = typename Variant::Storage>
WARPNORM_KERNEL void sum_gradient(const ChannelArguments& args, const GroupSet<AccOf<T>>& set,
                                  Slice slice, Table<AccOf<T>> partials) {
  const SliceWalk walk(args, set, slice);
  const SliceSpans<T> spans(args, slice);
  walk.template sum<Variant::kTogether>(partials, gradient_terms<Variant, true>(spans));
}

template <typename Variant, typename T = typename Variant::Storage>
WARPNORM_KERNEL void write_gradient(const ChannelArguments& args, const GroupSet<AccOf<T>>& set,
                                    Slice slice) {
  using V = Vec<AccOf<T>>;
  const SliceWalk walk(args, set, slice);
  const SliceSpans<T> spans(args, slice);
  const auto bind_terms = gradient_terms<Variant, false>(spans);
  // Given statistics have means of zero, and d must not make their product NaN. A branch would keep
  // the vectors from interleaving.
  const Words measured = Words{} - (args.reduction != Reduction::Given);
  walk.template write<Variant::kTogether>(spans.writes[kInput], [&](auto get) {
    return [&, terms = bind_terms(get), weight = get(kWeight), rstd = get(kRstd),
            means = Totals<V>{get(kMeanTerm), get(kMeanProduct)}](int64_t i, int64_t later,
                                                                  auto lanes) {
      const auto [h, d] = terms(i, later, lanes);
      const auto deviation = bit_cast<V>(bit_cast<Words>(d) & measured);
      return project<Math<AccOf<T>>>(h * weight, deviation, means) * rstd;
    };
  });
}

// ---- Work per channel ----

// Calls f(c) for whole vectors from channel `first` on, the last of which may reach past `count`.
template <typename Acc>
void for_each_vector(int64_t first, int64_t count, const auto& f) {
  for (int64_t c = first; c < first + count; c += kLanes<Acc>) f(c);
}

// Copies `count` values from `first` on, or `absent` if there are none.
template <typename T>
WARPNORM_KERNEL void widen(Array from, int64_t first, int64_t count, AccOf<T> absent,
                           AccOf<T>* to) {
  const typename Span<T>::Parameter values(from, first);
  sweep<AccOf<T>>(count, [&](int64_t i, auto lanes) {
    store_lanes(to + i, values ? values.load(i, lanes) : splat(absent), Full{});
  });
}

template <typename Acc>
GroupStats<Acc>* stats_of(const ChannelArguments& args, const Tiling& tiling,
                          const GroupSet<Acc>& set) {
  return static_cast<GroupStats<Acc>*>(args.stats) + tiling.first_group(set);
}

// Merges the slices' moments in double, about the mean of each group's first piece.
template <typename Acc>
WARPNORM_KERNEL void merge_moments(const ChannelArguments& args, const Tiling& tiling,
                                   const GroupSet<Acc>& set) {
  const double inverse_count = 1 / static_cast<double>(tiling.group_size);
  GroupStats<Acc>* stats = stats_of(args, tiling, set);
  const int64_t pieces = tiling.group_channels / tiling.pooled;
  for (int64_t first = 0; first * tiling.pooled < set.channels; first += pieces, ++stats) {
    const double origin = double{set.partials(0)[2][first]} + set.partials(0)[0][first];
    Totals<double> sums{};
    for (int64_t index = 0; index < tiling.slices; ++index) {
      const Slice slice = tiling.slice(set, index);
      const Table<Acc> partials = set.partials(index);
      const auto count = static_cast<double>(slice.samples * slice.positions * tiling.pooled);
      for (int64_t c = first; c < first + pieces; ++c) {
        const double delta = (partials[2][c] - origin) + partials[0][c];
        sums += {count * delta, count * (partials[1][c] + delta * delta)};
      }
    }
    const auto moments =
        Moments<double>::from_means(sums.terms * inverse_count, sums.products * inverse_count);
    *stats = measured_stats<Acc, DoubleMath>(args, tiling.group_size, origin, moments);
  }
}

template <typename T>
void copy_given(const ChannelArguments& args, const Tiling& tiling, const GroupSet<AccOf<T>>& set) {
  using Acc = AccOf<T>;
  const Table<Acc> given = set.partials(0);
  widen<T>(args.reads[GivenMean::slot], set.channel, set.channels, 0, given[0]);
  widen<T>(args.reads[GivenVariance::slot], set.channel, set.channels, 0, given[1]);
  GroupStats<Acc>* stats = stats_of(args, tiling, set);
  for_each_vector<Acc>(0, set.channels, [&](int64_t c) {
    const Vec<Acc> variances = given.load(1, c);
    Acc rstd[kLanes<Acc>];  // A loop of fixed length takes its roots in vectors.
    for (int lane = 0; lane < kLanes<Acc>; ++lane) {
      rstd[lane] = given_stats<DoubleMath>(args, Acc(0), variances[lane]).rstd;
    }
    std::memcpy(given[2] + c, rstd, sizeof rstd);
  });
  for (int64_t c = 0; c < set.channels; ++c) stats[c] = {given[2][c], given[0][c], 0, given[1][c]};
}

// Fills the coefficients that the statistics and the parameters decide.
template <typename T>
WARPNORM_KERNEL void prepare(const ChannelArguments& args, const Tiling& tiling,
                             const GroupSet<AccOf<T>>& set) {
  using Acc = AccOf<T>;
  using V = Vec<Acc>;
  const Table<Acc> k = set.coefficients;
  // The lanes past the last channel are computed on too. Stale bits there could be slow subnormals.
  const int64_t last_vector = (set.channels - 1) / kLanes<Acc> * kLanes<Acc>;
  for (int row = 0; row < GroupSet<Acc>::kCoefficientRows; ++row) k.store(row, last_vector, V{});
  widen<T>(args.reads[Weight::slot], set.channel, set.channels, 1, k[kWeight]);
  widen<T>(args.reads[Bias::slot], set.channel, set.channels, 0, k[kShift]);
  const GroupStats<Acc>* stats = stats_of(args, tiling, set);
  for (int64_t first = 0; first < set.channels; first += tiling.group_channels, ++stats) {
    const GroupStats<Acc> own = *stats;
    for_each_vector<Acc>(first, tiling.group_channels, [&](int64_t c) {
      k.store(kRstd, c, splat(own.rstd));
      k.store(kPivot, c, splat(own.pivot));
      k.store(kScale, c, splat(own.correction));  // Until the scale is known.
    });
  }
  for_each_vector<Acc>(0, set.channels, [&](int64_t c) {
    const GroupStats<V> each{k.load(kRstd, c), V{}, k.load(kScale, c), V{}};
    const auto map = ChannelMap<V>::of(each, k.load(kWeight, c), k.load(kShift, c));
    k.store(kScale, c, map.scale);
    k.store(kShift, c, map.shift);
  });
}

// Turns the slices' sums into each group's means, and adds them to the parameters'.
template <typename Acc>
WARPNORM_KERNEL void merge_gradient(const ChannelArguments& args, const Tiling& tiling,
                                    const GroupSet<Acc>& set, Acc* weight_sums, Acc* bias_sums) {
  const Table<Acc> k = set.coefficients;
  const bool first_in_block = set.sample == tiling.blocks.begin(set.block);
  const auto add = [&](Acc* sums, int64_t c, double value) {
    if (sums) sums[set.channel + c] = Acc(first_in_block ? value : value + sums[set.channel + c]);
  };
  const GroupStats<Acc>* stats = stats_of(args, tiling, set);
  for (int64_t first = 0; first < set.channels; first += tiling.group_channels, ++stats) {
    Totals<double> group{};  // Of g, and of g * xhat.
    for (int64_t c = first; c < first + tiling.group_channels; ++c) {
      Totals<double> sums{};
      for (int64_t index = 0; index < tiling.slices; ++index) {
        sums += {set.partials(index)[0][c], set.partials(index)[1][c]};
      }
      sums = channel_totals(args, sums, *stats);
      add(weight_sums, c, sums.products);
      add(bias_sums, c, sums.terms);
      group += sums * k[kWeight][c];
    }
    const auto means = args.reduction == Reduction::Given
                           ? Totals<double>{}
                           : group_means(args, tiling.group_size, group, *stats);
    for_each_vector<Acc>(first, tiling.group_channels, [&](int64_t c) {
      k.store(kMeanTerm, c, splat(Acc(means.terms)));
      k.store(kMeanProduct, c, splat(Acc(means.products)));
    });
  }
}

template <typename T>
void forward(const ChannelArguments& args, Runtime& runtime) {
  using Acc = AccOf<T>;
  void (*write)(const ChannelArguments&, const GroupSet<Acc>&, Slice) = nullptr;
  visit_variant<T>(args, [&]<typename Variant>(Variant) { write = write_output<Variant>; });
  const bool given = args.reduction == Reduction::Given;
  const Tiling tiling(args, /*sums=*/!given);
  tiling.run<Acc>(runtime, [&](const auto& for_each_set, const auto& for_each_slice) {
    if (!given) {
      for_each_slice([&](const GroupSet<Acc>& set, int64_t index) {
        measure<T>(args, set, tiling.slice(set, index), tiling.pooled, set.partials(index));
      });
    }
    for_each_set([&](const GroupSet<Acc>& set) {
      given ? copy_given<T>(args, tiling, set) : merge_moments(args, tiling, set);
      prepare<T>(args, tiling, set);
    });
    for_each_slice([&](const GroupSet<Acc>& set, int64_t index) {
      write(args, set, tiling.slice(set, index));
    });
  });
}

template <typename T>
void backward(const ChannelArguments& args, Runtime& runtime) {
  using Acc = AccOf<T>;
  void (*sum)(const ChannelArguments&, const GroupSet<Acc>&, Slice, Table<Acc>) = nullptr;
  void (*write)(const ChannelArguments&, const GroupSet<Acc>&, Slice) = nullptr;
  visit_variant<T>(args, [&]<typename Variant>(Variant) {
    sum = sum_gradient<Variant>;
    write = write_gradient<Variant>;
  });
  const Tiling tiling(args, /*sums=*/true);
  const ColumnSums<T> grad_weight(args.writes[Weight::slot], tiling.blocks.count, args.channels,
                                  runtime);
  const ColumnSums<T> grad_bias(args.writes[Bias::slot], tiling.blocks.count, args.channels,
                                runtime);
  tiling.run<Acc>(runtime, [&](const auto& for_each_set, const auto& for_each_slice) {
    for_each_set([&](const GroupSet<Acc>& set) { prepare<T>(args, tiling, set); });
    for_each_slice([&](const GroupSet<Acc>& set, int64_t index) {
      sum(args, set, tiling.slice(set, index), set.partials(index));
    });
    for_each_set([&](const GroupSet<Acc>& set) {
      merge_gradient(args, tiling, set, grad_weight.block(set.block), grad_bias.block(set.block));
    });
    if (!args.writes[kInput].data) return;
    for_each_slice([&](const GroupSet<Acc>& set, int64_t index) {
      write(args, set, tiling.slice(set, index));
    });
  });
  grad_weight.finish(runtime);
  grad_bias.finish(runtime);
}

}  // namespace

void channel_forward(const ChannelArguments& args, Runtime& runtime) {
  visit_storage(args.types, [&]<typename T>() { forward<T>(args, runtime); });
  if (args.running.mean.data) running_update(args.running, runtime);
}

void channel_backward(const ChannelArguments& args, Runtime& runtime) {
  visit_storage(args.types, [&]<typename T>() { backward<T>(args, runtime); });
}

void running_update(const RunningUpdate& args, Runtime& /*runtime*/) {
  visit_storage(args.types, [&]<typename T>() {
    using Acc = AccOf<T>;
    const typename Span<T>::Parameter means(args.mean), variances(args.variance);
    sweep<Acc>(args.channels, [&](int64_t c, auto lanes) {
      auto mean = means.load(c, lanes), variance = variances.load(c, lanes);
      for (int64_t lane = 0; lane < std::min(kLanes<Acc>, args.channels - c); ++lane) {
        const Running now = updated<Acc>({mean[lane], variance[lane]}, args, c + lane);
        mean[lane] = Acc(now.mean);
        variance[lane] = Acc(now.variance);
      }
      means.store(c, mean, lanes);
      variances.store(c, variance, lanes);
    });
  });
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
