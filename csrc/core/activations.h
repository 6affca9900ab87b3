// Every activation's formula and derivative, once, for all backends.
//
// A formula is generic over a math policy M, which works on M::Value: a scalar or a SIMD vector
// of M::Scalar. Besides operators, comparisons and ?: on values, a policy provides
//   splat(scalar), abs(x), fma(a, b, c),
//   reciprocal(x), which may be an ulp off, and for all but Sigmoid even at 1,
//   at_least(x, bound) and at_most(x, bound), which pass a NaN in x through,
//   exp2(x), which passes NaN through and saturates to 0 and infinity,
//   erfc(x), for double only.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/operands.h"

namespace warpnorm {

enum class Activation : uint8_t {
  Identity,
  Relu,
  Relu2,
  Gelu,
  GeluTanh,
  QuickGelu,
  Silu,
  Sigmoid,
  Relu6,
  Hardswish
};

template <typename M>
using ValueOf = typename M::Value;

inline constexpr double kLog2E = 1.4426950408889634;

// condition ? a : b, for a forward formula, which also runs on tensors as the plain definition.
template <typename M, typename Condition>
WARPNORM_INLINE ValueOf<M> where(Condition condition, ValueOf<M> a, ValueOf<M> b) {
  if constexpr (std::is_class_v<Condition>) {
    return M::where(condition, a, b);
  } else {
    return condition ? a : b;
  }
}

// Each formula has its `kind` and `name`, forward(x) = f(x), and backward(x, grad) = f'(x) * grad.
namespace formula {

struct Identity {
  static constexpr Activation kind = Activation::Identity;
  static constexpr const char* name = "identity";

  template <typename M>
  static WARPNORM_INLINE ValueOf<M> forward(ValueOf<M> x) {
    return x;
  }
  template <typename M>
  static WARPNORM_INLINE ValueOf<M> backward(ValueOf<M> /*x*/, ValueOf<M> grad) {
    return grad;
  }
};

struct Relu {
  static constexpr Activation kind = Activation::Relu;
  static constexpr const char* name = "relu";

  template <typename M>
  static WARPNORM_INLINE ValueOf<M> forward(ValueOf<M> x) {
    return M::at_least(x, M::splat(0));
  }
  template <typename M>
  static WARPNORM_INLINE ValueOf<M> backward(ValueOf<M> x, ValueOf<M> grad) {
    return x <= M::splat(0) ? M::splat(0) : grad;
  }
};

struct Relu2 {
  static constexpr Activation kind = Activation::Relu2;
  static constexpr const char* name = "relu2";

  template <typename M>
  static WARPNORM_INLINE ValueOf<M> forward(ValueOf<M> x) {
    const auto positive = Relu::forward<M>(x);
    return positive * positive;
  }
  template <typename M>
  static WARPNORM_INLINE ValueOf<M> backward(ValueOf<M> x, ValueOf<M> grad) {
    const auto positive = Relu::forward<M>(x);
    return (positive + positive) * grad;
  }
};

struct Relu6 {
  static constexpr Activation kind = Activation::Relu6;
  static constexpr const char* name = "relu6";

  template <typename M>
  static WARPNORM_INLINE ValueOf<M> forward(ValueOf<M> x) {
    return M::at_most(Relu::forward<M>(x), M::splat(6));
  }
  template <typename M>
  static WARPNORM_INLINE ValueOf<M> backward(ValueOf<M> x, ValueOf<M> grad) {
    return x >= M::splat(6) ? M::splat(0) : Relu::backward<M>(x, grad);
  }
};

// x * clamp(x + 3, 0, 6) / 6. As in torch, each kink has the slope of its straight side.
struct Hardswish {
  static constexpr Activation kind = Activation::Hardswish;
  static constexpr const char* name = "hardswish";

  template <typename M>
  static WARPNORM_INLINE ValueOf<M> forward(ValueOf<M> x) {
    const auto inside = M::at_most(M::at_least(x, M::splat(-3)), M::splat(3));
    return where<M>(x >= M::splat(3), x, inside * M::splat(1.0 / 6) * (inside + M::splat(3)));
  }
  template <typename M>
  static WARPNORM_INLINE ValueOf<M> backward(ValueOf<M> x, ValueOf<M> grad) {
    const auto curved = M::fma(x, M::splat(1.0 / 3), M::splat(0.5)) * grad;
    return x <= M::splat(-3) ? M::splat(0) : x >= M::splat(3) ? grad : curved;
  }
};

// x * Phi(x). It is built on the tail Phi(-|x|), because 1 + erf(x) cancels for negative x.
struct Gelu {
  static constexpr Activation kind = Activation::Gelu;
  static constexpr const char* name = "gelu";

  template <typename M>
  static WARPNORM_INLINE ValueOf<M> forward(ValueOf<M> x) {
    const auto a = distance<M>(x);
    return M::fma(-a, tail<M>(a), Relu::forward<M>(x));
  }
  template <typename M>
  static WARPNORM_INLINE ValueOf<M> backward(ValueOf<M> x, ValueOf<M> grad) {
    const auto a = distance<M>(x);
    const auto at_minus_a = M::fma(a * M::splat(-0.3989422804014327), bell<M>(a), tail<M>(a));
    return (x > M::splat(0) ? M::splat(1) - at_minus_a : at_minus_a) * grad;
  }

 private:
  // |x|, capped where the tail is already zero in double, so that infinity never meets zero.
  template <typename M>
  static WARPNORM_INLINE ValueOf<M> distance(ValueOf<M> x) {
    return M::at_most(M::abs(x), M::splat(40));
  }
  // exp(-a^2 / 2)
  template <typename M>
  static WARPNORM_INLINE ValueOf<M> bell(ValueOf<M> a) {
    return M::exp2(a * a * M::splat(-kLog2E / 2));
  }
  // Phi(-a). For float, a minimax fit of Phi(-a) / bell(a) on [0, 14], relative error 8e-7.
  template <typename M>
  static WARPNORM_INLINE ValueOf<M> tail(ValueOf<M> a) {
    if constexpr (std::is_same_v<typename M::Scalar, double>) {
      return M::erfc(a * M::splat(0.7071067811865476)) * M::splat(0.5);
    } else {
      const auto t = M::reciprocal(a + M::splat(3.75));
      auto fit = M::fma(t, M::splat(-682.282554), M::splat(507.472014));
      fit = M::fma(fit, t, M::splat(-38.0267605));
      fit = M::fma(fit, t, M::splat(26.3730841));
      fit = M::fma(fit, t, M::splat(4.56594515));
      fit = M::fma(fit, t, M::splat(1.51834711));
      fit = M::fma(fit, t, M::splat(0.39862822));
      return fit * (t * bell<M>(a));
    }
  }
};

// x * sigmoid(Self::linear * x + Self::cubic * x^3)
template <typename Self>
struct SigmoidWeighted {
  template <typename M>
  static WARPNORM_INLINE ValueOf<M> forward(ValueOf<M> x) {
    x = M::at_least(x, M::splat(-kSaturated));
    return x * M::reciprocal(divisor<M>(x));
  }
  template <typename M>
  static WARPNORM_INLINE ValueOf<M> backward(ValueOf<M> x, ValueOf<M> grad) {
    x = M::at_least(x, M::splat(-kSaturated));
    const auto d = divisor<M>(x), s = M::reciprocal(d);
    const auto slope = M::fma(odd_cubic<M>(x, Self::linear, 3 * Self::cubic), M::fma(-s, s, s), s);
    return d == M::splat(1) ? grad : slope * grad;  // A large x would magnify any error in s.
  }

 private:
  // Below minus this the sigmoid is 0 even in double. Clamping keeps infinity from zero.
  static constexpr double kSaturated = 1000;

  template <typename M>
  static WARPNORM_INLINE ValueOf<M> odd_cubic(ValueOf<M> x, double linear, double cubic) {
    if constexpr (Self::cubic == 0) {
      return x * M::splat(linear);
    } else {
      return x * M::fma(x * x, M::splat(cubic), M::splat(linear));
    }
  }
  // The sigmoid's reciprocal.
  template <typename M>
  static WARPNORM_INLINE ValueOf<M> divisor(ValueOf<M> x) {
    const auto power = odd_cubic<M>(x, -kLog2E * Self::linear, -kLog2E * Self::cubic);
    return M::exp2(power) + M::splat(1);
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
struct GeluTanh : SigmoidWeighted<GeluTanh> {
  static constexpr Activation kind = Activation::GeluTanh;
  static constexpr const char* name = "gelu_tanh";
  static constexpr double linear = 1.5957691216057308, cubic = linear * 0.044715;
};

struct QuickGelu : SigmoidWeighted<QuickGelu> {
  static constexpr Activation kind = Activation::QuickGelu;
  static constexpr const char* name = "quick_gelu";
  static constexpr double linear = 1.702, cubic = 0;
};

struct Silu : SigmoidWeighted<Silu> {
  static constexpr Activation kind = Activation::Silu;
  static constexpr const char* name = "silu";
  static constexpr double linear = 1, cubic = 0;
};

struct Sigmoid {
  static constexpr Activation kind = Activation::Sigmoid;
  static constexpr const char* name = "sigmoid";

  template <typename M>
  static WARPNORM_INLINE ValueOf<M> forward(ValueOf<M> x) {
    return M::reciprocal(M::exp2(x * M::splat(-kLog2E)) + M::splat(1));
  }
  template <typename M>
  static WARPNORM_INLINE ValueOf<M> backward(ValueOf<M> x, ValueOf<M> grad) {
    const auto s = forward<M>(x);
    return M::fma(-s, s, s) * grad;
  }
};

}  // namespace formula

template <typename... Formulas>
struct ActivationTable {
  template <typename F>
  static void for_each(F&& f) {
    (f(Formulas{}), ...);
  }
  // Calls f with the formula of `kind`, turning a run-time value into a type.
  template <typename F>
  static void visit(Activation kind, F&& f) {
    ((kind == Formulas::kind ? f(Formulas{}) : void()), ...);
  }
};

using PointwiseActivations = ActivationTable<formula::Relu, formula::Relu2, formula::Gelu,
                                             formula::GeluTanh, formula::QuickGelu, formula::Silu,
                                             formula::Sigmoid, formula::Relu6, formula::Hardswish>;

// Those that may follow a channel norm. Each is another build of that family's kernels.
using FusedActivations = ActivationTable<formula::Identity, formula::Relu, formula::Gelu,
                                         formula::Silu, formula::Relu6, formula::Hardswish>;

}  // namespace warpnorm
