// RMSNorm into fp8 or int8, in forward only. A row's scale takes the place of its statistics.
#pragma once

#include "core/statistics.h"
#include "core/steps/residual.h"

namespace warpnorm {

struct QuantizedNorm : RowNorm {
  static constexpr const char* name = "quantised";  // As stored programs spell it.
  using Operands = List<Input, Weight, Residual>;
  using Saved = List<>;
  static constexpr bool kMayCenter = false, kQuantizes = true, kSpecialised = false;

  static WARPNORM_INLINE constexpr float largest_code(DType dtype) {
    return dtype == DType::Int8 ? 127 : 448;
  }

  // From the row's largest magnitude. It is positive, or NaN if the row is not finite.
  template <typename M>
  static WARPNORM_INLINE ValueOf<M> scale_of(ValueOf<M> peak, DType dtype) {
    return M::at_least(nan_if_infinite(peak) / M::splat(largest_code(dtype)), M::splat(FLT_MIN));
  }

  // The byte nearest to x, a value over its row's scale, in the low bits of the word W. M provides
  // as_words and as_values, which keep the bits. Adding a large power of two does the rounding.
  template <typename M>
  static WARPNORM_INLINE auto encode(ValueOf<M> x, DType dtype) {
    if (dtype == DType::Int8) return M::as_words(x + M::splat(0x1.8p23)) & 0xffU;
    // e4m3 has eight steps to each power of two from 2^-6 up, and below that those of the first.
    const auto size = M::abs(x);
    const auto power = M::as_words(M::at_least(size, M::splat(0x1p-6))) & 0x7f800000U;
    const auto rounder = power + (20U << 23U);
    const auto steps = M::as_words(size + M::as_values(rounder)) - rounder;
    return ((steps + (power >> 20U) - (121U << 3U)) & 0x7fU) | (M::as_words(x) >> 24U & 0x80U);
  }
};

}  // namespace warpnorm
