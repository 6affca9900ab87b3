// From sums to statistics, for all backends.
//
// Kernels sum d = x - pivot and d^2 in one pass, starting from a pivot of zero or any better guess.
// The variance mean(d^2) - mean(d)^2 cancels only if the pivot lies several deviations from the
// mean. Then, and only then, the pass is repeated about the mean just found. Typical data takes
// one pass, a mean of 1e6 two or three, and constant data ends on its own value exactly.
#pragma once

#include <cfloat>

#include "core/arguments.h"

namespace warpnorm {

// Each repeat gains about six digits on the pivot, so this many passes always suffice.
inline constexpr int kMaxPasses = 6;

template <typename Acc>
struct Moments {
  Acc correction;  // mean(x - pivot)
  Acc variance;

  // An overflowed sum becomes NaN. Left infinite, it would normalise everything to zero.
  static WARPNORM_INLINE Moments from_means(Acc mean, Acc mean_square) {
    return {mean, mean_square - mean * mean + (mean_square - mean_square)};
  }

  // Whether to repeat the pass about pivot + correction: false for NaN, and a mask for vectors.
  WARPNORM_INLINE auto cancelled() const {
    return correction != 0 && correction * correction >= 4 * variance;
  }
};

// variance + eps, as a scalar or a vector, from squares that were summed in Acc. Below Acc's normal
// range the squares have lost their digits, and the result is NaN rather than a wrong scale.
template <typename Acc, typename Value>
WARPNORM_INLINE Value variance_plus_eps(Value variance, Value eps) {
  constexpr Acc kSmallest = sizeof(Acc) == sizeof(float) ? FLT_MIN : DBL_MIN;
  const Value total = variance + eps;
  return total < kSmallest ? total + static_cast<Acc>(__builtin_nanf("")) : total;
}

// The new running mean and variance of one channel.
struct Running {
  double mean, variance;
};

template <typename Acc>
WARPNORM_INLINE Running updated(Running old, const RunningUpdate& args, int64_t channel) {
  const auto* stats = static_cast<const GroupStats<Acc>*>(args.stats) + channel;
  double mean = 0, variance = 0;
  for (int64_t sample = 0; sample < args.samples; ++sample, stats += args.channels) {
    mean += static_cast<double>(stats->pivot) + stats->correction;
    variance += stats->variance;
  }
  const double keep = 1 - args.momentum, take = args.momentum / static_cast<double>(args.samples);
  return {keep * old.mean + take * mean, keep * old.variance + take * args.unbias * variance};
}

}  // namespace warpnorm
