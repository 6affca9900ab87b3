// The shared activation formulas, on a pack. The kind is a run-time value: one uniform branch per
// pack costs little, and saves a kernel for each kind.
#pragma once

#include "core/activations.h"
#include "cuda/formats.cuh"

namespace warpnorm::cuda {

template <typename T>
struct Math {
  using Scalar = T;
  using Value = T;

  static WARPNORM_DEVICE T splat(double x) { return static_cast<T>(x); }
  static WARPNORM_DEVICE T abs(T x) { return ::fabs(x); }
  static WARPNORM_DEVICE T fma(T a, T b, T c) { return ::fma(a, b, c); }
  static WARPNORM_DEVICE T at_least(T x, T bound) { return x < bound ? bound : x; }
  static WARPNORM_DEVICE T at_most(T x, T bound) { return x > bound ? bound : x; }
  static WARPNORM_DEVICE T exp2(T x) { return ::exp2(x); }
  static WARPNORM_DEVICE T erfc(T x) { return ::erfc(x); }
  // In float, the hardware's approximation, which is good to 2 ulp.
  static WARPNORM_DEVICE T reciprocal(T x) {
    if constexpr (std::is_same_v<T, float>) {
      return __fdividef(1, x);
    } else {
      return 1 / x;
    }
  }
};

template <typename... Formulas, typename F>
WARPNORM_DEVICE void visit_formula(ActivationTable<Formulas...>, Activation kind, F&& f) {
  static_cast<void>(((kind == Formulas::kind && (f(Formulas{}), true)) || ...));
}

// x = f(x)
template <typename Table, typename T, int N>
WARPNORM_DEVICE void activate(Activation kind, Pack<T, N>& x) {
  visit_formula(Table{}, kind, [&](auto formula) {
    unrolled<N>([&](int i) { x[i] = formula.template forward<Math<T>>(x[i]); });
  });
}

// grad = f'(x) * grad
template <typename Table, typename T, int N>
WARPNORM_DEVICE void differentiate(Activation kind, const Pack<T, N>& x, Pack<T, N>& grad) {
  visit_formula(Table{}, kind, [&](auto formula) {
    unrolled<N>([&](int i) { grad[i] = formula.template backward<Math<T>>(x[i], grad[i]); });
  });
}

}  // namespace warpnorm::cuda
