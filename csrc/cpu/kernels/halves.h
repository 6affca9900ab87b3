// Conversions between a vector of floats and the half types. Narrowing rounds to nearest even.
#pragma once

#include "cpu/kernels/simd.h"

namespace warpnorm::cpu::WARPNORM_ISA {

using Shorts = Vec<uint16_t, kVectorBytes / 2>;

WARPNORM_INLINE Words zero_extend(Shorts v) {
#if defined(__AVX512F__)
  return bit_cast<Words>(_mm512_cvtepu16_epi32(bit_cast<__m256i>(v)));
#elif defined(__AVX2__)
  return bit_cast<Words>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(v)));
#else
  return __builtin_convertvector(v, Words);
#endif
}

// Every lane must already fit in 16 bits.
WARPNORM_INLINE Shorts truncate(Words v) {
#if defined(__AVX512F__)
  return bit_cast<Shorts>(_mm512_cvtepi32_epi16(bit_cast<__m512i>(v)));
#elif defined(__AVX2__)
  const auto words = bit_cast<__m256i>(v);
  return bit_cast<Shorts>(
      _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
#else
  return __builtin_convertvector(v, Shorts);
#endif
}

struct BFloat16 {
  uint16_t bits;

  // On x86 one shuffle puts each value into the high half of its lane.
  static WARPNORM_INLINE Floats widen(Shorts v) {
#if defined(__AVX512F__)
    constexpr Words kSource = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    return bit_cast<Floats>(_mm512_maskz_permutexvar_epi16(
        0xaaaaaaaa, bit_cast<__m512i>(kSource), _mm512_castsi256_si512(bit_cast<__m256i>(v))));
#elif defined(__AVX2__)
    constexpr Words kSource = Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
    return bit_cast<Floats>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bit_cast<__m128i>(v)),
                                                bit_cast<__m256i>(kSource)));
#elif defined(__aarch64__)
    return bit_cast<Floats>(vshll_n_u16(v, 16));
#else
    return bit_cast<Floats>(zero_extend(v) << 16);
#endif
  }

  // A NaN needs a bit of its payload in the high half. Those from arithmetic or from widen() have.
  static WARPNORM_INLINE Shorts narrow(Floats v) {
#if defined(__AVX512BF16__)
    return bit_cast<Shorts>(_mm512_cvtneps_pbh(v));
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
    return bit_cast<Shorts>(vcvt_bf16_f32(v));
#else
    return truncate(carried(v) >> 16);
#endif
  }

  static WARPNORM_INLINE Floats round(Floats v) {
#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
    return widen(narrow(v));
#else
    return bit_cast<Floats>(carried(v) & 0xffff0000);
#endif
  }

 private:
  // The high halves are v, rounded. Half a step is added, except to a tie that is even already, and
  // to a NaN, which it could carry away. One ordered comparison finds both.
  static WARPNORM_INLINE Words carried(Floats v) {
    const auto word = bit_cast<Words>(v);
    const auto even_tie = bit_cast<Floats>(word & 0xfffe8000);
#if defined(__AVX2__) && !defined(__AVX512F__)
    return word + (bit_cast<Words>(_mm256_cmp_ps(v, even_tie, _CMP_NEQ_OQ)) & 0x8000);
#else
    return Math<float>::abs(v) > Math<float>::abs(even_tie) ? word + 0x8000 : word;
#endif
  }
};

struct Float16 {
  uint16_t bits;

  static WARPNORM_INLINE Floats widen(Shorts v) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(bit_cast<__m256i>(v));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(bit_cast<__m128i>(v));
#elif defined(__aarch64__)
    return vcvt_f32_f16(vreinterpret_f16_u16(v));
#else
    const Words word = zero_extend(v), shifted = (word & 0x7fff) << 13;
    const auto normal = shifted + (112U << 23);
    const auto subnormal = bit_cast<Words>(bit_cast<Floats>(normal + (1U << 23)) - 0x1p-14F);
    const Words magnitude = shifted >= (31U << 23) ? shifted | (255U << 23)
                            : shifted < (1U << 23) ? subnormal
                                                   : normal;
    return bit_cast<Floats>(magnitude | (word & 0x8000) << 16);
#endif
  }

  static WARPNORM_INLINE Shorts narrow(Floats v) {
#if defined(__AVX512F__)
    return bit_cast<Shorts>(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    return bit_cast<Shorts>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
    return vreinterpret_u16_f16(vcvt_f16_f32(v));
#else
    const Floats size = Math<float>::abs(v);
    const auto word = bit_cast<Words>(size);
    const Words normal = (word - (112U << 23) + 0xfff + (word >> 13 & 1)) >> 13;
    // Adding 0.5 rounds to multiples of 2^-24, the subnormal spacing.
    const Words subnormal = bit_cast<Words>(size + 0.5F) - bit_cast<uint32_t>(0.5F);
    const Words beyond = size == size ? Words{} + 0x7c00 : Words{} + 0x7e00;
    const Words magnitude = size < 0x1p-14F ? subnormal : size < 0x1p16F ? normal : beyond;
    return truncate(magnitude | (bit_cast<Words>(v) >> 16 & 0x8000));
#endif
  }

  static WARPNORM_INLINE Floats round(Floats v) { return widen(narrow(v)); }
};

}  // namespace warpnorm::cpu::WARPNORM_ISA
