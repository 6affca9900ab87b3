// Cross-entropy over the classes of each row: its kernels' arguments, and its formulas.
//
// A class's score is rate * level. The level is the logit itself, up to its sign, or under a soft
// cap its tanh. Kernels subtract the row's highest level before they multiply by the rate, so large
// logits lose nothing. They leave the target out of the sum of exponentials, since the loss and the
// target's gradient would otherwise cancel where its probability is near 1.
#pragma once

#include "core/arguments.h"

namespace warpnorm {

// What a row keeps for backward.
template <typename Acc>
struct LossStats {
  Acc peak;           // Its highest level.
  Acc inverse_total;  // 1 / the sum of all its weights.
  Acc miss;           // 1 - the target's probability.
};
inline constexpr int kLossStats = 3;

// Forward writes the losses and the stats. Backward reads the stats, and writes grad_logits.
// An ignored row has zeros for all three. Any other target that is no class gives a loss of NaN.
struct LossArguments {
  Types types;
  int64_t rows = 0;
  int64_t classes = 0;
  Array logits;
  int64_t stride = 0;  // Between their rows.
  const int64_t* targets = nullptr;
  int64_t ignore_index = 0;

  bool capped = false;
  Number gain;  // What a logit is multiplied by, before any tanh.
  Number rate, rate_log2e;
  Number scale;  // gain * rate
  Number smoothing, inverse_classes;

  // In the accumulator type.
  void* losses = nullptr;
  void* stats = nullptr;
  const void* grad_losses = nullptr;
  int64_t grad_stride = 0;  // Zero if all rows share one.

  Array grad_logits;  // Contiguous, in the logits' type. It may be the logits themselves.
};

// The formulas for each class, under a math policy of core/activations.h.
template <typename M, bool Capped>
class Scores {
  using Acc = typename M::Scalar;
  using Value = ValueOf<M>;

 public:
  explicit WARPNORM_INLINE Scores(const LossArguments& args)
      : gain_(M::splat(args.gain.as<Acc>())), rate_log2e_(M::splat(args.rate_log2e.as<Acc>())) {}

  WARPNORM_INLINE Value level(Value logit) const {
    return Capped ? tanh(logit * gain_) : logit * gain_;
  }

  // A class's probability, times the row's total.
  WARPNORM_INLINE Value weight(Value level, Value peak) const {
    return M::exp2((level - peak) * rate_log2e_);
  }

  // Through the soft cap.
  static WARPNORM_INLINE Value backward(Value level, Value grad) {
    return Capped ? M::fma(-level, level, M::splat(1)) * grad : grad;
  }

 private:
  // (1 - e) / (1 + e) for e = exp(-2|y|). That cancels near zero, where five terms of Lambert's
  // continued fraction are exact to rounding.
  static WARPNORM_INLINE Value tanh(Value y) {
    const Value size = M::abs(y), square = y * y, one = M::splat(1);
    const Value e = M::exp2(size * M::splat(-2 * kLog2E));
    const Value odd = y * M::fma(square + M::splat(105), square, M::splat(945));
    const Value even = M::fma(M::fma(square, M::splat(15), M::splat(420)), square, M::splat(945));
    const auto near = size < M::splat(sizeof(Acc) == sizeof(float) ? 0.625 : 0.125);
    const Value far = y < M::splat(0) ? e - one : one - e;
    return (near ? odd : far) * M::reciprocal(near ? even : one + e);
  }

  Value gain_, rate_log2e_;
};

// Where a peak starts. It is finite, so that a class at -inf has no weight even among its like.
template <typename Acc>
WARPNORM_INLINE constexpr Acc lowest_peak() {
  return static_cast<Acc>(sizeof(Acc) == sizeof(float) ? -FLT_MAX : -DBL_MAX);
}

// Label smoothing needs the mean level. It is summed about the target's, unless that is a mask's.
template <typename Acc>
WARPNORM_INLINE Acc pivot_for(Acc target_level) {
  return target_level > Acc(-1e20) ? target_level : 0;
}

// What forward finds in a row.
template <typename T>
struct LossSums {
  T target;  // Its level.
  T peak;
  T others;  // The weights of all classes but the target.
  T gaps;    // pivot - level, over all classes.

  template <typename Acc>
  WARPNORM_INLINE Acc finish(const LossArguments& args, LossStats<Acc>& stats) const {
    const T rate = args.rate.as<T>(), smoothing = args.smoothing.as<T>();
    const T own = exp2((target - peak) * args.rate_log2e.as<T>());
    const T inverse_total = 1 / (others + own), log_total = log1p(others + (own - 1));
    stats = {Acc(peak), Acc(inverse_total), Acc(others * inverse_total)};
    const T to_target = peak - target;
    if (!args.smoothing.nonzero) return Acc(log_total + rate * to_target);
    const T to_mean = (peak - pivot_for(target)) + gaps * args.inverse_classes.as<T>();
    return Acc(log_total + rate * ((1 - smoothing) * to_target + smoothing * to_mean));
  }
};

// Before any cap, a row's gradient is per_weight * weight + uniform, but for the target's.
template <typename Acc>
struct LossSlopes {
  Acc per_weight, uniform, at_target;

  WARPNORM_INLINE LossSlopes(const LossArguments& args, const LossStats<Acc>& stats, int64_t row) {
    const Acc grad =
        static_cast<const Acc*>(args.grad_losses)[row * args.grad_stride] * args.scale.as<Acc>();
    const Acc smoothing = args.smoothing.as<Acc>();
    const Acc share = smoothing * args.inverse_classes.as<Acc>();
    per_weight = grad * stats.inverse_total;
    uniform = -grad * share;
    at_target = grad * ((smoothing - share) - stats.miss);
  }
};

}  // namespace warpnorm
