// LayerNorm and RMSNorm, of the input or of summed = input + residual.
#pragma once

#include "core/steps/affine.h"

namespace warpnorm {

struct Residual : Operand<3, Extent::Element> {
  static constexpr const char* name = "residual";
};

struct RowNorm : Affine<> {
  static constexpr const char* name = "row_norm";
  using Operands = List<Input, Weight, Bias, Residual>;
  using Saved = List<Input, Weight, Bias>;
  using Addends = List<Input, Residual>;
  static constexpr bool kSums = true, kSharesGradient = true, kSpecialised = true;

  template <typename At>
  static WARPNORM_INLINE ValueAt<At> sum(const At& at) {
    return at.read(Input{}) + at.read(Residual{});
  }

  template <typename At>
  static WARPNORM_INLINE void source_backward(const At& at, ValueAt<At> grad) {
    if (at.has(GradSummed{})) grad = grad + at.read(GradSummed{});
    at.gradient(Input{}, grad);
    if constexpr (At::kMixed) at.gradient(Residual{}, grad);  // Else one tensor serves both.
  }
};

}  // namespace warpnorm
