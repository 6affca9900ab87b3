// Adaptive LayerNorm and RMSNorm: norm(input) * (1 + scale) + shift.
#pragma once

#include "core/steps/affine.h"

namespace warpnorm {

struct Scale : Operand<3, Extent::Sample> {
  static constexpr const char* name = "scale";
  static constexpr bool required = true;
};

struct Shift : Operand<4, Extent::Sample> {
  static constexpr const char* name = "shift";
};

struct ModulatedNorm : Affine<> {
  static constexpr const char* name = "modulated";
  using Operands = List<Input, Weight, Bias, Scale, Shift>;
  using Saved = Operands;

  template <typename At, typename M = typename At::Math>
  static WARPNORM_INLINE ValueAt<At> finish(const At& at, ValueAt<At> xhat) {
    return M::fma(normed(at, xhat), at.read(Scale{}) + M::splat(1), at.read(Shift{}));
  }

  template <typename At, typename M = typename At::Math>
  static WARPNORM_INLINE ValueAt<At> finish_backward(const At& at, ValueAt<At> xhat,
                                                     ValueAt<At> grad) {
    at.gradient(Scale{}, grad, normed(at, xhat));
    at.gradient(Shift{}, grad);
    grad = grad * (at.read(Scale{}) + M::splat(1));
    return has_affine(at) ? Affine::finish_backward(at, xhat, grad) : grad;
  }

 private:
  // Most models have neither.
  template <typename At>
  static WARPNORM_INLINE bool has_affine(const At& at) {
    return at.has(Weight{}) || at.has(Bias{});
  }
  template <typename At>
  static WARPNORM_INLINE ValueAt<At> normed(const At& at, ValueAt<At> xhat) {
    return has_affine(at) ? Affine::finish(at, xhat) : xhat;
  }
};

}  // namespace warpnorm
