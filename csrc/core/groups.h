// What the channel norms compute once for each group or channel.
//
// Their loops never form xhat. They work on d = x - pivot, and the rest of the statistics is folded
// into coefficients. T is double, or the accumulator type Acc where double would be slow.
#pragma once

#include "core/statistics.h"

namespace warpnorm {

// One group's saved statistics. The variance is biased.
template <typename Acc>
struct GroupStats {
  Acc rstd, pivot, correction, variance;
};

// M is a policy on scalars of type T, which also provides inverse_sqrt. The squares were summed in
// Acc, so a mean square outside its range is not to be trusted, even where T can hold it.
template <typename Acc, typename M, typename T>
WARPNORM_INLINE GroupStats<Acc> measured_stats(const ChannelArguments& args, int64_t count, T pivot,
                                               Moments<T> moments) {
  const auto rstd_of = [](T squares, T eps) {
    const Acc rounded = static_cast<Acc>(squares);
    return M::inverse_sqrt(variance_plus_eps<Acc>(squares + (rounded - rounded), eps));
  };
  const T mean = pivot + moments.correction;
  if (args.reduction == Reduction::Length) {
    const T mean_square = moments.variance + mean * mean;
    return {Acc(rstd_of(mean_square, 0) * M::inverse_sqrt(T(count))), 0, 0, Acc(mean_square)};
  }
  return {Acc(rstd_of(moments.variance, args.eps.as<T>())), Acc(mean),
          Acc((pivot - Acc(mean)) + moments.correction), nan_if_infinite(Acc(moments.variance))};
}

template <typename M, typename Acc>
WARPNORM_INLINE GroupStats<Acc> given_stats(const ChannelArguments& args, Acc mean, Acc variance) {
  return {Acc(M::inverse_sqrt(variance + args.eps.as<ValueOf<M>>())), mean, 0, variance};
}

// xhat * weight + bias, as d * scale + shift. Constant data has no correction, and so gives exactly
// the bias.
template <typename V>
struct ChannelMap {
  V pivot, scale, shift;

  static WARPNORM_INLINE ChannelMap of(const GroupStats<V>& stats, V weight, V bias) {
    const V scale = stats.rstd * weight;
    return {stats.pivot, scale, bias - stats.correction * scale};
  }
  template <typename M>
  WARPNORM_INLINE V apply(const V& d) const {
    return M::fma(d, scale, shift);
  }
};

// From a channel's sums of h and h * d, where h is the gradient of the map's result, to those of h
// and h * xhat, which are the gradients of its bias and its weight. Without statistics the slope of
// an activation is unknown, although ReLU reports 1 at NaN.
template <typename T, typename Acc>
WARPNORM_INLINE Totals<T> channel_totals(const ChannelArguments& args, const Totals<T>& sums,
                                         const GroupStats<Acc>& stats) {
  const bool unknown = args.activation != Activation::Identity && stats.rstd != stats.rstd;
  return {unknown ? T(stats.rstd) : sums.terms,
          (sums.products - stats.correction * sums.terms) * stats.rstd};
}

// From a group's sums of g and g * xhat over `count` values, to the means that project() takes with
// d in the place of xhat. Given statistics have none: zero times d could be NaN.
template <typename T, typename Acc>
WARPNORM_INLINE Totals<T> group_means(const ChannelArguments& args, int64_t count, Totals<T> sums,
                                      const GroupStats<Acc>& stats) {
  if (args.reduction != Reduction::Length) {
    sums = sums * (1 / static_cast<T>(count));
  } else if (count == 1) {
    sums.products = 0;  // The gradient is exactly zero, which the projection would leave rounded.
  } else {
    sums.terms = 0;
  }
  const T slope = sums.products * stats.rstd;
  return {sums.terms - stats.correction * slope, slope};
}

// The running mean and variance of one channel.
struct Running {
  double mean, variance;
};

template <typename Acc>
WARPNORM_INLINE Running running_of(const GroupStats<Acc>& stats) {
  return {static_cast<double>(stats.pivot) + stats.correction, stats.variance};
}

// The new values, from the sums of the statistics of some samples.
WARPNORM_INLINE Running blended(Running old, const RunningUpdate& args, Running sums,
                                int64_t samples) {
  const double keep = 1 - args.momentum, take = args.momentum / static_cast<double>(samples);
  return {keep * old.mean + take * sums.mean,
          keep * old.variance + take * args.unbias * sums.variance};
}

template <typename Acc>
WARPNORM_INLINE Running updated(Running old, const RunningUpdate& args, int64_t channel) {
  const auto* stats = static_cast<const GroupStats<Acc>*>(args.stats) + channel;
  Running sums{};
  for (int64_t sample = 0; sample < args.samples; ++sample, stats += args.channels) {
    const Running one = running_of(*stats);
    sums = {sums.mean + one.mean, sums.variance + one.variance};
  }
  return blended(old, args, sums, args.samples);
}

}  // namespace warpnorm
