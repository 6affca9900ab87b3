// Vector arithmetic: the math policy of core/activations.h, on the compiler's vector types.
//
// This folder is compiled once per instruction set, each time in the namespace WARPNORM_ISA, and
// without floating-point contraction. So a value is computed the same way wherever it lies: in a
// loop's body or its tail, in any batch, on any thread.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "core/operands.h"

namespace warpnorm::cpu::WARPNORM_ISA {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

// On x86 the portable build serves only double and old processors, so it spares build time: it
// neither unrolls nor specialises.
#if defined(__x86_64__) && !defined(__AVX2__)
inline constexpr bool kTuned = false;
#else
inline constexpr bool kTuned = true;
#endif

template <typename T, int Bytes>
struct VectorOf {
  using Type [[gnu::vector_size(Bytes)]] = T;
};
template <typename T, int Bytes = kVectorBytes>
using Vec = typename VectorOf<T, Bytes>::Type;

// Static, because g++ 11 exports a variable template whatever -fvisibility says.
template <typename Acc>
static constexpr int64_t kLanes = kVectorBytes / sizeof(Acc);

using Floats = Vec<float>;
using Doubles = Vec<double>;
using Words = Vec<uint32_t>;

template <typename To, typename From>
WARPNORM_INLINE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <typename Acc>
WARPNORM_INLINE Vec<Acc> splat(Acc value) {
  return value - Vec<Acc>{};
}

// a * b + c, rounded once where the instruction set can.
template <typename V>
WARPNORM_INLINE V fma(V a, V b, V c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  if constexpr (std::is_same_v<V, Doubles>) {
    return vfmaq_f64(c, a, b);
  } else {
    return vfmaq_f32(c, a, b);
  }
#else
  return a * b + c;
#endif
}

template <typename V>
WARPNORM_INLINE V inverse_sqrt(V x) {
#if defined(__AVX512F__)
  return 1 / _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return 1 / _mm256_sqrt_ps(x);
#else
  for (size_t lane = 0; lane < sizeof x / sizeof x[0]; ++lane) x[lane] = __builtin_sqrt(x[lane]);
  return 1 / x;
#endif
}

// Lane k of the result is lane source(k) of a followed by b.
template <auto source, typename V, int... K>
WARPNORM_INLINE V pick(V a, V b, std::integer_sequence<int, K...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, source(K)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){source(K)...});
#endif
}

template <auto source, typename V>
WARPNORM_INLINE V pick(V a, V b) {
  return pick<source>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>());
}

// In each run of Run lanes: the even or the odd units of Unit lanes, of a and then of b.
template <int Odd, int Unit, int Run, int Lanes>
constexpr int one_of_a_pair(int lane) {
  const int unit = lane % (Run / 2) / Unit * 2 + Odd;
  return lane % Run / (Run / 2) * Lanes + lane / Run * Run + unit * Unit + lane % Unit;
}

// One step in summing the lanes of vectors, which each have `Left` partial sums: a's and b's are
// added in pairs, into one vector. After the last step, the totals lie in the order of the vectors.
// The first steps stay within 16 bytes, where a shuffle is cheapest.
template <int Left, typename V>
WARPNORM_INLINE V add_pairs(V a, V b) {
  constexpr int kAll = sizeof a / sizeof a[0], kNear = 16 / sizeof a[0];
  constexpr bool kWithin = Left * kNear > kAll;
  constexpr int kUnit = kWithin ? 1 : kNear, kRun = kWithin ? kNear : kAll;
  return pick<one_of_a_pair<0, kUnit, kRun, kAll>>(a, b) +
         pick<one_of_a_pair<1, kUnit, kRun, kAll>>(a, b);
}

template <typename V, int Left = sizeof(V) / sizeof(V{}[0])>
WARPNORM_INLINE auto sum_lanes(V v) {
  if constexpr (Left == 1) {
    return v[0];
  } else {
    return sum_lanes<V, Left / 2>(add_pairs<Left>(v, v));
  }
}

template <typename Acc>
struct Math {
  using Scalar = Acc;
  using Value = Vec<Acc>;

  static WARPNORM_INLINE Value splat(double value) { return WARPNORM_ISA::splat(Acc(value)); }
  static WARPNORM_INLINE Value fma(Value a, Value b, Value c) { return WARPNORM_ISA::fma(a, b, c); }
  static WARPNORM_INLINE Value reciprocal(Value x) { return 1 / x; }

  static WARPNORM_INLINE Value abs(Value x) {
    return bit_cast<Value>(bit_cast<Words>(x) & ~bit_cast<Words>(splat(-0.0)));
  }

  // The x86 instructions return their second operand if either is NaN.
  static WARPNORM_INLINE Value at_least(Value x, Value bound) {
#if defined(__AVX512F__)
    return _mm512_max_ps(bound, x);
#elif defined(__AVX2__)
    return _mm256_max_ps(bound, x);
#else
    return bound > x ? bound : x;
#endif
  }
  static WARPNORM_INLINE Value at_most(Value x, Value bound) {
#if defined(__AVX512F__)
    return _mm512_min_ps(bound, x);
#elif defined(__AVX2__)
    return _mm256_min_ps(bound, x);
#else
    return bound < x ? bound : x;
#endif
  }

  // 2^floor(x) times a polynomial in the fraction.
  static WARPNORM_INLINE Value exp2(Value x) {
    if constexpr (std::is_same_v<Acc, double>) {
      return Value{__builtin_exp2(x[0]), __builtin_exp2(x[1])};
    } else {
#ifdef __AVX512F__
      const Value fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
      return _mm512_scalef_ps(exp2_of_fraction(fraction), x);
#else
      // The clamps land on the exponents of zero and infinity, and adding `shifter` leaves the
      // biased exponent in the low bits.
      const Value shifter = splat(0x1.8p23 + 127);
      x = at_most(at_least(x, splat(-126.75)), splat(128.25));
#if defined(__AVX2__)
      const Value whole = _mm256_floor_ps(x);
#elif defined(__aarch64__)
      const Value whole = vrndmq_f32(x);
#else
      const Value whole = (x - splat(0.5) + shifter) - shifter;
#endif
      return exp2_of_fraction(x - whole) * bit_cast<Value>(bit_cast<Words>(whole + shifter) << 23);
#endif
    }
  }

  static WARPNORM_INLINE Value erfc(Value x) {
    return Value{__builtin_erfc(x[0]), __builtin_erfc(x[1])};
  }

 private:
  // A minimax fit on [0, 1], relative error 8e-8.
  static WARPNORM_INLINE Value exp2_of_fraction(Value f) {
    Value fit = fma(f, splat(0.00186713971), splat(0.0090170099));
    fit = fma(fit, f, splat(0.0557999277));
    fit = fma(fit, f, splat(0.240164446));
    fit = fma(fit, f, splat(0.693151312));
    return fma(fit, f, splat(1));
  }
};

}  // namespace warpnorm::cpu::WARPNORM_ISA
