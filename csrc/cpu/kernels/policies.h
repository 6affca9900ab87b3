// The policies that the formulas of core/ run on: vectors for steps, and scalars for groups.
#pragma once

#include "cpu/kernels/simd.h"

namespace warpnorm::cpu::WARPNORM_ISA {

template <typename Acc>
struct VectorMath : Math<Acc> {
  using Value = Vec<Acc>;

  template <typename Formula>
  static WARPNORM_INLINE Value activate(Formula /*formula*/, Value x) {
    return Formula::template forward<Math<Acc>>(x);
  }
  template <typename Formula>
  static WARPNORM_INLINE Value differentiate(Formula /*formula*/, Value x, Value grad) {
    return Formula::template backward<Math<Acc>>(x, grad);
  }
  static WARPNORM_INLINE Value zero_if_less(Value a, Value b, Value value) {
    return a < b ? Value{} : value;
  }
  static WARPNORM_INLINE Words as_words(Value x) { return bit_cast<Words>(x); }
  static WARPNORM_INLINE Value as_values(Words x) { return bit_cast<Value>(x); }
};

struct DoubleMath {
  using Value = double;

  static WARPNORM_INLINE double inverse_sqrt(double x) { return 1 / __builtin_sqrt(x); }
};

}  // namespace warpnorm::cpu::WARPNORM_ISA
