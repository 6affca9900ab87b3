// A norm of summed = dropout(input) + residual. Backward draws the same mask again.
#pragma once

#include "core/steps/residual.h"

namespace warpnorm {

// Options: the share of elements that are dropped, and the factor on the others.
inline constexpr int kDropRate = 2, kKeepScale = 3;

// Absent if nothing is dropped.
struct RandomKey : Operand<4, Extent::Key> {
  static constexpr const char* name = "key";
  static constexpr bool differentiable = false;
};

struct DropoutNorm : Affine<> {
  static constexpr const char* name = "dropout";
  using Operands = List<Input, Weight, Bias, Residual, RandomKey>;
  using Saved = List<Input, Weight, Bias, RandomKey>;
  using Addends = List<Input, Residual>;
  static constexpr bool kSums = true, kAlwaysSums = true;

  template <typename At>
  static WARPNORM_INLINE ValueAt<At> sum(const At& at) {
    return drop(at, at.read(Input{})) + at.read(Residual{});
  }

  template <typename At>
  static WARPNORM_INLINE void source_backward(const At& at, ValueAt<At> grad) {
    if (at.has(GradSummed{})) grad = grad + at.read(GradSummed{});
    at.gradient(Input{}, drop(at, grad));
    at.gradient(Residual{}, grad);
  }

 protected:
  // A product, so that a dropped NaN stays NaN, as in torch.
  template <typename At, typename M = typename At::Math>
  static WARPNORM_INLINE ValueAt<At> drop(const At& at, ValueAt<At> x) {
    if (!at.has(RandomKey{})) return x;
    return x * M::zero_if_less(at.uniform(RandomKey{}), option<M>(at.args, kDropRate),
                               option<M>(at.args, kKeepScale));
  }
};

}  // namespace warpnorm
