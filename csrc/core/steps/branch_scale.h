// Norms of summed = input * branch_scale + residual: LayerScale, a DiT's gate, stochastic depth.
#pragma once

#include "core/steps/dropout.h"
#include "core/steps/modulation.h"

namespace warpnorm {

struct BranchScale : Operand<6, Extent::Sample> {
  static constexpr const char* name = "branch_scale";
  static constexpr double absent = 1;
};

// From the gradient of input * branch_scale to those of its factors.
template <typename At>
WARPNORM_INLINE void branch_backward(const At& at, ValueAt<At> grad) {
  if (at.has(Branch{})) at.gradient(BranchScale{}, grad, at.read(Branch{}));
  at.gradient(Input{}, grad, at.read(BranchScale{}));
}

// norm(dropout(input) * branch_scale + residual)
struct ScaledNorm : DropoutNorm {
  static constexpr const char* name = "scaled_sum";
  using Operands = List<Input, Weight, Bias, Residual, RandomKey, BranchScale>;
  using Saved = List<Input, Weight, Bias, RandomKey, BranchScale>;
  using Addends = List<Input, Residual, BranchScale>;
  static constexpr bool kScales = true;

  template <typename At>
  static WARPNORM_INLINE ValueAt<At> sum(const At& at) {
    return At::Math::fma(drop(at, at.read(Input{})), at.read(BranchScale{}), at.read(Residual{}));
  }

  template <typename At>
  static WARPNORM_INLINE void source_backward(const At& at, ValueAt<At> grad) {
    if (at.has(GradSummed{})) grad = grad + at.read(GradSummed{});
    branch_backward(at, drop(at, grad));
    at.gradient(Residual{}, grad);
  }
};

// The scale has the residual's usual slot.
struct ModulatedResidual : Operand<5, Extent::Element> {
  static constexpr const char* name = "residual";
};

// norm(input * branch_scale + residual) * (1 + scale) + shift
struct ModulatedSumNorm : ModulatedNorm {
  static constexpr const char* name = "modulated_sum";
  using Operands = List<Input, Weight, Bias, Scale, Shift, ModulatedResidual, BranchScale>;
  using Saved = List<Input, Weight, Bias, Scale, Shift, BranchScale>;
  using Addends = List<Input, ModulatedResidual, BranchScale>;
  static constexpr bool kSums = true, kAlwaysSums = true, kScales = true, kSharesGradient = true;

  template <typename At>
  static WARPNORM_INLINE ValueAt<At> sum(const At& at) {
    return At::Math::fma(at.read(Input{}), at.read(BranchScale{}), at.read(ModulatedResidual{}));
  }

  template <typename At>
  static WARPNORM_INLINE void source_backward(const At& at, ValueAt<At> grad) {
    if (at.has(GradSummed{})) grad = grad + at.read(GradSummed{});
    branch_backward(at, grad);
    at.gradient(ModulatedResidual{}, grad);
  }
};

}  // namespace warpnorm
