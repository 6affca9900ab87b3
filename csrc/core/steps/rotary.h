// Rotary embedding, x * cos + turn(x) * sin, alone or after an RMSNorm. The columns that have an
// angle come in pairs, and `turn` maps each pair (a, b) to (-b, a). The other columns pass through.
#pragma once

#include "core/steps/affine.h"

namespace warpnorm {

// One for all heads, or one for each.
struct HeadWeight : Weight {
  static constexpr Extent extent = Extent::Sample;
};

struct Cos : Operand<2, Extent::Angle> {
  static constexpr const char* name = "cos";
  static constexpr bool required = true;
};

struct Sin : Operand<3, Extent::Angle> {
  static constexpr const char* name = "sin";
  static constexpr bool required = true;
};

// An option of Rotary: apply the transpose, which takes the output's gradient to the input's.
inline constexpr int kTransposed = 2;

// It is linear in its input, which backward therefore needs only for the gradients of cos and sin.
// A Value holds whole pairs, and the caller's `turn` knows where they lie in it.
struct Rotary {
  static constexpr const char* name = "rotary";
  static constexpr Family family = Family::Rotary;
  using Operands = List<Input, Cos, Sin>;
  using Saved = List<Cos, Sin>;

  template <typename M, typename V, typename Turn>
  static WARPNORM_INLINE V forward(const V& x, const V& cos, const V& sin, const Turn& turn) {
    return M::fma(x, cos, turn(x) * sin);
  }
  // The two columns of a pair may have different angles, so this is not forward with -sin.
  template <typename M, typename V, typename Turn>
  static WARPNORM_INLINE V transposed(const V& grad, const V& cos, const V& sin, const Turn& turn) {
    return M::fma(grad, cos, -turn(grad * sin));
  }
};

// Rotary::forward of finish(xhat). Backward finds rstd again, in the pass that it makes anyway.
struct RotaryNorm : Affine<HeadWeight> {
  static constexpr const char* name = "rotary_norm";
  static constexpr Family family = Family::Rotary;
  static constexpr bool kMayCenter = false;
  using Operands = List<Input, HeadWeight, Cos, Sin>;
  using Saved = Operands;
};

}  // namespace warpnorm
