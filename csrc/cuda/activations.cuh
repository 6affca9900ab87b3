// The shared activation formulas, on a pack. The kind is a run-time value: one uniform branch in a
// kernel costs little, and saves a kernel for each kind.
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
  static WARPNORM_DEVICE T erfc(T x) { return ::erfc(x); }
  // In float these lose results below 1.2e-38, and so activations below about 1e-36.
  static WARPNORM_DEVICE float exp2(float x) { return approximate_exp2(x); }
  static WARPNORM_DEVICE double exp2(double x) { return ::exp2(x); }
  static WARPNORM_DEVICE float reciprocal(float x) { return approximate_reciprocal(x); }
  static WARPNORM_DEVICE double reciprocal(double x) { return 1 / x; }
};

template <typename... Formulas, typename F>
WARPNORM_DEVICE void visit_formula(ActivationTable<Formulas...>, Activation kind, F&& f) {
  static_cast<void>(((kind == Formulas::kind && (f(Formulas{}), true)) || ...));
}

// x = f(x)
template <typename Formula, typename T, int N>
WARPNORM_DEVICE void activate(Formula, Pack<T, N>& x) {
  unrolled<N>([&](int i) { x[i] = Formula::template forward<Math<T>>(x[i]); });
}

// grad = f'(x) * grad
template <typename Formula, typename T, int N>
WARPNORM_DEVICE void differentiate(Formula, const Pack<T, N>& x, Pack<T, N>& grad) {
  unrolled<N>([&](int i) { grad[i] = Formula::template backward<Math<T>>(x[i], grad[i]); });
}

}  // namespace warpnorm::cuda
