// GroupNorm, InstanceNorm, BatchNorm and WeightNorm, in the phases that tiling.h describes.
//
// With d = x - pivot, and coefficients per channel:
//   z = d * scale + shift,  output = activation(z)
//   dz = activation'(z) * grad_output,  grad_input = rstd * ((dz * weight - offset) - d * slope)
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/slices.h"

namespace warpnorm::cpu::WARPNORM_ISA {
namespace {

enum Coefficient : uint8_t { kPivot, kScale, kShift, kWeight, kRstd, kOffset, kSlope };

// ---- Passes over a slice ----

template <typename T>
WARPNORM_KERNEL void measure(const ChannelForward& args, const Unit<AccOf<T>>& unit, Slice slice,
                             int64_t pooled, Table<AccOf<T>> partials) {
  SliceWalk(args, unit, slice).pooling(pooled).measure(partials, Span<T>(args.input, slice.offset));
}

template <typename T, typename Formula>
WARPNORM_KERNEL void write_output(const ChannelForward& args, const Unit<AccOf<T>>& unit,
                                  Slice slice) {
  const SliceWalk walk(args, unit, slice);
  const Span<T> x(args.input, slice.offset), output(args.output, slice.offset);
  const int64_t ahead = walk.ahead();
  walk.write(output, [&](auto get) {
    return
        [&, pivot = get(kPivot), scale = get(kScale), shift = get(kShift)](int64_t i, auto lanes) {
          x.prefetch(i + ahead);
          const auto z = fma(x.load(i, lanes) - pivot, scale, shift);
          return Formula::template forward<Math<AccOf<T>>>(z);
        };
  });
}

// Binds coefficients to a function that gives {dz, d}.
template <typename T, typename Formula>
auto gradient_terms(const ChannelBackward& args, Slice slice, int64_t ahead) {
  const Span<T> x(args.input, slice.offset), grad_output(args.grad_output, slice.offset);
  return [=](auto get) {
    return
        [=, pivot = get(kPivot), scale = get(kScale), shift = get(kShift)](int64_t i, auto lanes) {
          x.prefetch(i + ahead);
          grad_output.prefetch(i + ahead);
          const auto d = x.load(i, lanes) - pivot;
          const auto dz = Formula::template backward<Math<AccOf<T>>>(fma(d, scale, shift),
                                                                     grad_output.load(i, lanes));
          return Terms<Vec<AccOf<T>>>{dz, d};
        };
  };
}

template <typename T, typename Formula>
WARPNORM_KERNEL void sum_gradient(const ChannelBackward& args, const Unit<AccOf<T>>& unit,
                                  Slice slice, Table<AccOf<T>> partials) {
  const SliceWalk walk(args, unit, slice);
  walk.sum(partials, gradient_terms<T, Formula>(args, slice, walk.ahead()));
}

template <typename T, typename Formula>
WARPNORM_KERNEL void write_gradient(const ChannelBackward& args, const Unit<AccOf<T>>& unit,
                                    Slice slice) {
  const SliceWalk walk(args, unit, slice);
  const Span<T> grad_input(args.grad_input, slice.offset);
  const int64_t ahead = walk.ahead();
  const auto bind_terms = gradient_terms<T, Formula>(args, slice, ahead);
  const bool given = args.reduction == Reduction::Given;  // The slope is 0, but d may be infinite.
  walk.write(grad_input, [&](auto get) {
    return [&, terms = bind_terms(get), weight = get(kWeight), rstd = get(kRstd),
            offset = get(kOffset), slope = get(kSlope)](int64_t i, auto lanes) {
      const auto [dz, d] = terms(i, lanes);
      const auto direct = dz * weight - offset;
      return (given ? direct : fma(-d, slope, direct)) * rstd;
    };
  });
}

// ---- Work per channel ----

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
GroupStats<Acc>* stats_of(const ChannelNorm& args, const Tiling& tiling, const Unit<Acc>& unit) {
  return static_cast<GroupStats<Acc>*>(args.stats) + tiling.first_group(unit);
}

double rstd_of(double variance) { return 1 / __builtin_sqrt(variance); }

// Merges the slices' moments in double, about the mean of each group's first piece.
template <typename Acc>
WARPNORM_KERNEL void merge_moments(const ChannelForward& args, const Tiling& tiling,
                                   const Unit<Acc>& unit) {
  const auto size = static_cast<double>(tiling.group_size);
  const double share = 1 / size;
  GroupStats<Acc>* stats = stats_of(args, tiling, unit);
  const int64_t pieces = tiling.group_channels / tiling.pooled;
  for (int64_t first = 0; first * tiling.pooled < unit.channels; first += pieces, ++stats) {
    const double origin = double{unit.partials(0)[2][first]} + unit.partials(0)[0][first];
    Sums<double> sums{};
    for (int64_t index = 0; index < tiling.slices; ++index) {
      const Slice slice = tiling.slice(unit, index);
      const Table<Acc> partials = unit.partials(index);
      const auto count = static_cast<double>(slice.samples * slice.positions * tiling.pooled);
      for (int64_t c = first; c < first + pieces; ++c) {
        const double delta = (partials[2][c] - origin) + partials[0][c];
        sums += {count * delta, count * (partials[1][c] + delta * delta)};
      }
    }
    const auto moments = Moments<double>::from_means(sums.u * share, sums.uv * share);
    const double mean = origin + moments.correction;
    if (args.reduction == Reduction::Length) {
      const double mean_square = moments.variance + mean * mean;
      *stats = {Acc(rstd_of(variance_plus_eps<Acc>(mean_square, 0.0) * size)), 0, 0,
                Acc(mean_square)};
    } else {
      *stats = {Acc(rstd_of(variance_plus_eps<Acc>(moments.variance, args.eps))), Acc(mean),
                Acc((origin - Acc(mean)) + moments.correction), Acc(moments.variance)};
    }
  }
}

template <typename T>
void copy_given(const ChannelForward& args, const Tiling& tiling, const Unit<AccOf<T>>& unit) {
  using Acc = AccOf<T>;
  const Table<Acc> given = unit.partials(0);
  widen<T>(args.mean, unit.channel, unit.channels, 0, given[0]);
  widen<T>(args.variance, unit.channel, unit.channels, 0, given[1]);
  GroupStats<Acc>* stats = stats_of(args, tiling, unit);
  for (int64_t c = 0; c < unit.channels; ++c) {
    stats[c] = {Acc(rstd_of(given[1][c] + args.eps)), given[0][c], 0, given[1][c]};
  }
}

// Fills the coefficients that the statistics and the parameters decide.
template <typename T>
WARPNORM_KERNEL void prepare(const ChannelNorm& args, const Tiling& tiling,
                             const Unit<AccOf<T>>& unit) {
  using Acc = AccOf<T>;
  const Table<Acc> k = unit.coefficients;
  // The lanes past the last channel are computed on too. Stale bits there could be slow subnormals.
  const int64_t last_vector = (unit.channels - 1) / kLanes<Acc> * kLanes<Acc>;
  for (int row = 0; row < Unit<Acc>::kCoefficientRows; ++row) k.store(row, last_vector, Vec<Acc>{});
  widen<T>(args.weight, unit.channel, unit.channels, 1, k[kWeight]);
  widen<T>(args.bias, unit.channel, unit.channels, 0, k[kShift]);
  const GroupStats<Acc>* stats = stats_of(args, tiling, unit);
  for (int64_t first = 0; first < unit.channels; first += tiling.group_channels, ++stats) {
    for (int64_t c = first; c < first + tiling.group_channels; ++c) {
      k[kPivot][c] = stats->pivot;
      k[kRstd][c] = stats->rstd;
      k[kScale][c] = stats->rstd * k[kWeight][c];
      k[kShift][c] -= stats->correction * k[kScale][c];
    }
  }
}

// Turns the slices' sums into each group's offset and slope, and adds them to the parameters'.
template <typename Acc>
WARPNORM_KERNEL void merge_gradient(const ChannelBackward& args, const Tiling& tiling,
                                    const Unit<Acc>& unit, Acc* weight_sums, Acc* bias_sums) {
  const Table<Acc> k = unit.coefficients;
  const double share = 1 / static_cast<double>(tiling.group_size);
  const bool first_in_block = unit.sample == tiling.blocks.begin(unit.block);
  const auto add = [&](Acc* sums, int64_t c, double value) {
    if (sums) sums[unit.channel + c] = Acc(first_in_block ? value : value + sums[unit.channel + c]);
  };
  const GroupStats<Acc>* stats = stats_of(args, tiling, unit);
  for (int64_t first = 0; first < unit.channels; first += tiling.group_channels, ++stats) {
    Sums<double> group{};  // Of g, and of g * xhat.
    for (int64_t c = first; c < first + tiling.group_channels; ++c) {
      Sums<double> sums{};
      for (int64_t index = 0; index < tiling.slices; ++index) {
        sums += {unit.partials(index)[0][c], unit.partials(index)[1][c]};
      }
      const double projection = (sums.uv - stats->correction * sums.u) * stats->rstd;
      add(weight_sums, c, projection);
      // Without statistics an activation's slope is unknown, although ReLU reports 1 at NaN.
      const bool unknown = args.activation != Activation::Identity && __builtin_isnan(stats->rstd);
      add(bias_sums, c, unknown ? stats->rstd : sums.u);
      group += {sums.u * k[kWeight][c], projection * k[kWeight][c]};
    }
    double offset = 0, slope = 0;
    if (args.reduction == Reduction::Length && tiling.group_size == 1) {
      offset = group.u;  // The gradient is exactly zero, which the projection would leave rounded.
    } else if (args.reduction == Reduction::Length) {
      slope = group.uv * stats->rstd;
    } else if (args.reduction != Reduction::Given) {
      slope = group.uv * share * stats->rstd;
      offset = group.u * share - stats->correction * slope;
    }
    for (int64_t c = first; c < first + tiling.group_channels; ++c) {
      k[kOffset][c] = Acc(offset);
      k[kSlope][c] = Acc(slope);
    }
  }
}

template <typename T>
void forward(const ChannelForward& args, Runtime& runtime) {
  using Acc = AccOf<T>;
  decltype(&write_output<T, formula::Identity>) write = nullptr;
  FusedActivations::visit(args.activation, [&]<typename F>(F) { write = write_output<T, F>; });
  const bool given = args.reduction == Reduction::Given;
  const Tiling tiling(args);
  tiling.run<Acc>(runtime, [&](const auto& for_each_unit, const auto& for_each_slice) {
    if (!given) {
      for_each_slice([&](const Unit<Acc>& unit, int64_t index) {
        measure<T>(args, unit, tiling.slice(unit, index), tiling.pooled, unit.partials(index));
      });
    }
    for_each_unit([&](const Unit<Acc>& unit) {
      given ? copy_given<T>(args, tiling, unit) : merge_moments(args, tiling, unit);
      prepare<T>(args, tiling, unit);
    });
    for_each_slice([&](const Unit<Acc>& unit, int64_t index) {
      write(args, unit, tiling.slice(unit, index));
    });
  });
}

template <typename T>
void backward(const ChannelBackward& args, Runtime& runtime) {
  using Acc = AccOf<T>;
  decltype(&sum_gradient<T, formula::Identity>) sum = nullptr;
  decltype(&write_gradient<T, formula::Identity>) write = nullptr;
  FusedActivations::visit(args.activation, [&]<typename F>(F) {
    sum = sum_gradient<T, F>;
    write = write_gradient<T, F>;
  });
  const Tiling tiling(args);
  const ColumnSums<T> grad_weight(args.grad_weight, tiling.blocks.count, args.channels, runtime);
  const ColumnSums<T> grad_bias(args.grad_bias, tiling.blocks.count, args.channels, runtime);
  tiling.run<Acc>(runtime, [&](const auto& for_each_unit, const auto& for_each_slice) {
    for_each_unit([&](const Unit<Acc>& unit) { prepare<T>(args, tiling, unit); });
    for_each_slice([&](const Unit<Acc>& unit, int64_t index) {
      sum(args, unit, tiling.slice(unit, index), unit.partials(index));
    });
    for_each_unit([&](const Unit<Acc>& unit) {
      merge_gradient(args, tiling, unit, grad_weight.block(unit.block),
                     grad_bias.block(unit.block));
    });
    if (!args.grad_input.data) return;
    for_each_slice([&](const Unit<Acc>& unit, int64_t index) {
      write(args, unit, tiling.slice(unit, index));
    });
  });
  grad_weight.finish(runtime);
  grad_bias.finish(runtime);
}

}  // namespace

void channel_forward(const ChannelForward& args, Runtime& runtime) {
  visit_storage(args.types, [&]<typename T>() { forward<T>(args, runtime); });
}

void channel_backward(const ChannelBackward& args, Runtime& runtime) {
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
