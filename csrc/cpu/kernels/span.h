// Typed access to memory, a vector at a time. It keeps storage types out of the kernels.
#pragma once

#include "cpu/kernels/halves.h"
#include "cpu/kernels/policies.h"

namespace warpnorm::cpu::WARPNORM_ISA {

// How many lanes an access covers. A partial load fills the others with zero.
struct Full {};
struct Part {
  int64_t count;  // At least one.
};

template <typename Acc>
WARPNORM_INLINE constexpr int64_t count_of(Full) {
  return kLanes<Acc>;
}
template <typename Acc>
WARPNORM_INLINE int64_t count_of(Part part) {
  return part.count;
}

template <typename V, typename T>
WARPNORM_INLINE V load_lanes(const T* from, Full) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <typename V, typename T>
WARPNORM_INLINE void store_lanes(T* to, V v, Full) {
  std::memcpy(static_cast<void*>(to), &v, sizeof v);
}

template <typename V>
using Lane = std::remove_cvref_t<decltype(V{}[0])>;

// A loop. Unrolled, these would be most of the code, and as a memcpy they would cost the caller all
// its vector registers.
template <typename To, typename From>
WARPNORM_INLINE void copy_lanes(To* to, const From* from, Part part) {
  int64_t lane = 0;
  do {
    to[lane] = bit_cast<To>(from[lane]);
    asm("" : "+r"(lane));
  } while (++lane < part.count);
}

template <typename V, typename T>
WARPNORM_INLINE V load_lanes(const T* from, Part part) {
#ifdef __AVX512F__
  const auto mask = static_cast<__mmask16>((1U << part.count) - 1);
  if constexpr (sizeof(T) == 2) {
    return bit_cast<V>(_mm256_maskz_loadu_epi16(mask, from));
  } else {
    return _mm512_maskz_loadu_ps(mask, from);
  }
#elif defined(__AVX2__)
  const auto count = static_cast<int16_t>(part.count);
  if constexpr (sizeof(T) == 2) {  // Whole pairs, and then the last element.
    const __m128i pairs = _mm_maskload_epi32(reinterpret_cast<const int*>(from),
                                             bit_cast<__m128i>(Vec<int, 16>{1, 3, 5, 7} < count));
    const V last = V{} + bit_cast<uint16_t>(from[count - 1]);
    return Vec<int16_t, 16>{1, 2, 3, 4, 5, 6, 7, 8} == count ? last : bit_cast<V>(pairs);
  } else {
    return _mm256_maskload_ps(from, bit_cast<__m256i>(Vec<int>{0, 1, 2, 3, 4, 5, 6, 7} < count));
  }
#else
  V v{};
  copy_lanes(reinterpret_cast<Lane<V>*>(&v), from, part);
  return v;
#endif
}

template <typename V, typename T>
WARPNORM_INLINE void store_lanes(T* to, V v, Part part) {
#ifdef __AVX512F__
  const auto mask = static_cast<__mmask16>((1U << part.count) - 1);
  if constexpr (sizeof(T) == 2) {
    _mm256_mask_storeu_epi16(to, mask, bit_cast<__m256i>(v));
  } else {
    _mm512_mask_storeu_ps(to, mask, v);
  }
#else
  copy_lanes(to, reinterpret_cast<const Lane<V>*>(&v), part);
#endif
}

// Zeroes the lanes that an access does not cover, before they enter a sum.
template <typename V>
WARPNORM_INLINE V covered(V v, Full) {
  return v;
}

template <typename V>
WARPNORM_INLINE V covered(V v, Part part) {
  static constexpr Lane<V> kIndex[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_lanes<V>(kIndex, Full{}) < static_cast<Lane<V>>(part.count) ? v : V{};
}

// The storage type of a call that mixes float with Half: each operand says which at run time.
template <typename Half>
struct Mixed {};

template <typename T>
using AccOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T>
inline constexpr bool kIsHalf = sizeof(T) == 2;
template <typename T>
inline constexpr bool kIsMixed = std::is_empty_v<T>;

template <typename T>
class Span {
 public:
  using Acc = AccOf<T>;
  using Parameter = std::conditional_t<kIsHalf<T>, Span<Mixed<T>>, Span>;

  Span() = default;
  explicit Span(T* data) : data_(data) {}
  explicit Span(Array array, int64_t offset = 0)
      : data_(array.data ? static_cast<T*>(array.data) + offset : nullptr) {}

  explicit operator bool() const { return data_ != nullptr; }

  Vec<Acc> load(int64_t i, auto lanes) const {
    if constexpr (kIsHalf<T>) {
      return T::widen(load_lanes<Shorts>(data_ + i, lanes));
    } else {
      return load_lanes<Vec<Acc>>(data_ + i, lanes);
    }
  }

  // Returns the values as stored.
  Vec<Acc> store(int64_t i, Vec<Acc> v, auto lanes) const {
    if constexpr (kIsHalf<T>) {
      store_lanes(data_ + i, T::narrow(v), lanes);
    } else {
      store_lanes(data_ + i, v, lanes);
    }
    return round_to_half(v);
  }

  // The index may lie beyond the data.
  WARPNORM_INLINE void prefetch(int64_t i) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data_) + i * sizeof(T)));
  }

  static Vec<Acc> round_to_half(Vec<Acc> v) {
    if constexpr (kIsHalf<T>) return T::round(v);
    return v;
  }

 private:
  T* data_;  // With a default, an array of Spans would be cleared by a loop and stay in memory.
};

template <typename Half>
class Span<Mixed<Half>> {
 public:
  using Acc = float;
  using Parameter = Span;

  Span() = default;
  explicit Span(Array array, int64_t offset = 0)
      : is_half_(array.dtype != DType::Float32),
        data_(array.data ? static_cast<char*>(array.data) + offset * (is_half_ ? 2 : 4) : nullptr) {
  }

  explicit operator bool() const { return data_ != nullptr; }

  Floats load(int64_t i, auto lanes) const {
    return is_half_ ? as<Half>().load(i, lanes) : as<float>().load(i, lanes);
  }
  Floats store(int64_t i, Floats v, auto lanes) const {
    if (!is_half_) return as<float>().store(i, v, lanes);
    // A signalling NaN may have come from a float operand untouched.
    if constexpr (std::is_same_v<Half, BFloat16>) v = v == v ? v : bit_cast<Floats>(~Words{});
    return as<Half>().store(i, v, lanes);
  }
  WARPNORM_INLINE void prefetch(int64_t i) const { as<Half>().prefetch(is_half_ ? i : 2 * i); }
  static Floats round_to_half(Floats v) { return Span<Half>::round_to_half(v); }

 private:
  template <typename T>
  Span<T> as() const {
    return Span<T>(static_cast<T*>(data_));
  }

  bool is_half_;
  void* data_;
};

template <typename T>
WARPNORM_INLINE Span<T> row_of(const Rows& rows, int64_t row, int64_t column = 0) {
  if (rows.sizes[0] == 0) [[likely]] {
    return Span<T>(rows, row * rows.strides[0] + column);
  }
  return Span<T>(rows, rows.offset(row) + column);
}

// Calls f.operator()<T>() with the storage type of a call's operands. Mixed serves any call of its
// half type, so it stands in where speed matters less than build time. A build for BF16
// instructions is only called for that type, and only the portable one for double.
template <bool Specialised = true, typename F>
void visit_storage(Types types, const F& f) {
  const auto visit_half = [&]<typename Half, bool Alone>() {
    if constexpr (Alone) {
      if (!types.mixed) return f.template operator()<Half>();
    }
    f.template operator()<Mixed<Half>>();
  };
  if (types.narrowest == DType::BFloat16) return visit_half.template operator()<BFloat16, kTuned>();
#if !defined(__AVX512BF16__) && !defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  if (types.narrowest == DType::Float32) return f.template operator()<float>();
  if (types.narrowest == DType::Float16) {
    return visit_half.template operator()<Float16, (kTuned && Specialised)>();
  }
  if constexpr (kVectorBytes == 16) f.template operator()<double>();
#endif
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
