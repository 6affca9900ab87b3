// A pack is the adjacent elements that a thread reads at once. The formulas of core/ run on one
// element under Math, and on a whole pack under PackMath.
#pragma once

#include <type_traits>

#include "core/activations.h"
#include "cuda/platform.cuh"

namespace warpnorm::cuda {

template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T elements[N];

  WARPNORM_INLINE T& operator[](int i) { return elements[i]; }
  WARPNORM_INLINE const T& operator[](int i) const { return elements[i]; }
};

// Calls f(0) to f(N - 1), unrolled so that arrays indexed by the argument stay in registers.
template <int N, typename F>
WARPNORM_INLINE void unrolled(F&& f) {
#pragma unroll
  for (int i = 0; i < N; ++i) f(i);
}

// The pack of element(0) to element(N - 1).
template <int N, typename F>
WARPNORM_INLINE auto pack_of(F&& element) {
  Pack<decltype(element(0)), N> pack;
  unrolled<N>([&](int i) { pack[i] = element(i); });
  return pack;
}

template <typename T, int N>
WARPNORM_INLINE Pack<T, N> operator+(const Pack<T, N>& a, const Pack<T, N>& b) {
  return pack_of<N>([&](int i) { return a[i] + b[i]; });
}
template <typename T, int N>
WARPNORM_INLINE Pack<T, N> operator-(const Pack<T, N>& a, const Pack<T, N>& b) {
  return pack_of<N>([&](int i) { return a[i] - b[i]; });
}
template <typename T, int N>
WARPNORM_INLINE Pack<T, N> operator*(const Pack<T, N>& a, const Pack<T, N>& b) {
  return pack_of<N>([&](int i) { return a[i] * b[i]; });
}
template <typename T, int N>
WARPNORM_INLINE Pack<T, N> operator-(const Pack<T, N>& a) {
  return pack_of<N>([&](int i) { return -a[i]; });
}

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
  static WARPNORM_DEVICE T inverse_sqrt(T x) { return ::rsqrt(x); }
  // In float these lose results below 1.2e-38, and so activations below about 1e-36.
  static WARPNORM_DEVICE float exp2(float x) { return approximate_exp2(x); }
  static WARPNORM_DEVICE double exp2(double x) { return ::exp2(x); }
  static WARPNORM_DEVICE float reciprocal(float x) { return approximate_reciprocal(x); }
  static WARPNORM_DEVICE double reciprocal(double x) { return 1 / x; }
  static WARPNORM_DEVICE uint32_t as_words(float x) { return __float_as_uint(x); }
  static WARPNORM_DEVICE float as_values(uint32_t x) { return __uint_as_float(x); }
};

// For where 1 must give exactly 1, which the hardware's approximations do not promise.
template <typename T>
struct ExactAtOne : Math<T> {
  static WARPNORM_DEVICE T inverse_sqrt(T x) {
    const T rough = ::rsqrt(x), error = ::fma(-x * rough, rough, T{1});
    return error == error ? ::fma(error * T{0.5}, rough, rough) : rough;  // One step of Newton's.
  }
  static WARPNORM_DEVICE float reciprocal(float x) { return reciprocal_unless_one(x); }
  static WARPNORM_DEVICE double reciprocal(double x) { return 1 / x; }
};

template <typename T, int N>
struct PackMath {
  using Scalar = T;
  using Value = Pack<T, N>;
  using M = Math<T>;
  // A saturated sigmoid is the reciprocal of 1. The other formulas can bear an ulp there.
  template <typename Formula>
  using For = std::conditional_t<std::is_same_v<Formula, formula::Sigmoid>, ExactAtOne<T>, M>;

  template <typename Number>
  static WARPNORM_DEVICE Value splat(Number x) {
    return pack_of<N>([&](int) { return static_cast<T>(x); });
  }
  static WARPNORM_DEVICE Value abs(const Value& x) {
    return pack_of<N>([&](int i) { return M::abs(x[i]); });
  }
  static WARPNORM_DEVICE Value fma(const Value& a, const Value& b, const Value& c) {
    return pack_of<N>([&](int i) { return M::fma(a[i], b[i], c[i]); });
  }
  static WARPNORM_DEVICE Value at_least(const Value& x, const Value& bound) {
    return pack_of<N>([&](int i) { return M::at_least(x[i], bound[i]); });
  }
  static WARPNORM_DEVICE Value at_most(const Value& x, const Value& bound) {
    return pack_of<N>([&](int i) { return M::at_most(x[i], bound[i]); });
  }
  static WARPNORM_DEVICE Value zero_if_less(const Value& a, const Value& b, const Value& value) {
    return pack_of<N>([&](int i) { return a[i] < b[i] ? T{0} : value[i]; });
  }
  template <typename Formula>
  static WARPNORM_DEVICE Value activate(Formula, const Value& x) {
    return pack_of<N>([&](int i) { return Formula::template forward<For<Formula>>(x[i]); });
  }
  template <typename Formula>
  static WARPNORM_DEVICE Value differentiate(Formula, const Value& x, const Value& grad) {
    return pack_of<N>(
        [&](int i) { return Formula::template backward<For<Formula>>(x[i], grad[i]); });
  }
};

// An activation's kind is a run-time value: one uniform branch in a kernel costs little, and saves
// a kernel for each kind.
template <typename... Formulas, typename F>
WARPNORM_DEVICE void visit_formula(ActivationTable<Formulas...>, Activation kind, F&& f) {
  static_cast<void>(((kind == Formulas::kind && (f(Formulas{}), true)) || ...));
}

}  // namespace warpnorm::cuda
