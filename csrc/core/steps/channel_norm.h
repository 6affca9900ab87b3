// Group, Instance, Batch and Weight norm: f(z + residual), where z = xhat * weight + bias comes
// from the ChannelMap of core/groups.h.
#pragma once

#include "core/steps/affine.h"

namespace warpnorm {

struct Shortcut : Operand<3, Extent::Element> {
  static constexpr const char* name = "residual";
};

// For Reduction::Given. Backward reads their copy in the saved statistics.
struct GivenMean : Operand<4, Extent::Column> {
  static constexpr const char* name = "running_mean";
  static constexpr bool differentiable = false;
};
struct GivenVariance : Operand<5, Extent::Column> {
  static constexpr const char* name = "running_var";
  static constexpr bool differentiable = false;
};

struct ChannelNorm {
  static constexpr const char* name = "channel_norm";
  static constexpr Family family = Family::Channels;
  using Operands = List<Input, Weight, Bias, Shortcut, GivenMean, GivenVariance>;
  using Saved = List<Input, Weight, Bias, Shortcut>;

  template <typename At, typename Formula>
  static WARPNORM_INLINE ValueAt<At> finish(const At& at, Formula formula, ValueAt<At> z) {
    return At::Math::activate(formula, joined(at, z));
  }

  // Gives the gradient of z.
  template <typename At, typename Formula>
  static WARPNORM_INLINE ValueAt<At> finish_backward(const At& at, Formula formula, ValueAt<At> z,
                                                     ValueAt<At> grad) {
    grad = At::Math::differentiate(formula, joined(at, z), grad);
    if (at.has(Shortcut{})) at.gradient(Shortcut{}, grad);
    return grad;
  }

 private:
  template <typename At>
  static WARPNORM_INLINE ValueAt<At> joined(const At& at, ValueAt<At> z) {
    return at.has(Shortcut{}) ? z + at.read(Shortcut{}) : z;
  }
};

}  // namespace warpnorm
