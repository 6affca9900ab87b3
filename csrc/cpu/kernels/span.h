// Typed access to memory, a vector at a time. It keeps storage types out of the kernels.
#pragma once

#include "cpu/kernels/halves.h"
#include "cpu/kernels/simd.h"

namespace warpnorm::cpu::WARPNORM_ISA {

// How many lanes an access covers. A partial load fills the others with zero.
struct Full {};
struct Part {
  int64_t count;
};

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

template <typename V, typename T>
WARPNORM_INLINE V load_lanes(const T* from, Part part) {
#ifdef __AVX512F__
  const auto mask = static_cast<__mmask16>((1U << part.count) - 1);
  if constexpr (sizeof(T) == 2) {
    return bit_cast<V>(_mm256_maskz_loadu_epi16(mask, from));
  } else {
    return _mm512_maskz_loadu_ps(mask, from);
  }
#else
  V v{};
#pragma GCC unroll 8
  for (size_t lane = 0; lane + 1 < sizeof v / sizeof(T); ++lane) {
    if (lane >= static_cast<size_t>(part.count)) break;
    v[lane] = bit_cast<std::remove_cvref_t<decltype(v[0])>>(from[lane]);
  }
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
#pragma GCC unroll 8
  for (size_t lane = 0; lane + 1 < sizeof v / sizeof(T); ++lane) {
    if (lane >= static_cast<size_t>(part.count)) break;
    to[lane] = bit_cast<T>(v[lane]);
  }
#endif
}

// Zeroes the lanes that an access does not cover, before they enter a sum.
template <typename V>
WARPNORM_INLINE V covered(V v, Full) {
  return v;
}

template <typename V>
WARPNORM_INLINE V covered(V v, Part part) {
  static constexpr std::remove_cvref_t<decltype(v[0])> kIndex[] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                                   8, 9, 10, 11, 12, 13, 14, 15};
  using Acc = std::remove_cvref_t<decltype(kIndex[0])>;
  return load_lanes<V>(kIndex, Full{}) < static_cast<Acc>(part.count) ? v : V{};
}

// The storage type of a call that mixes float with Half: each operand says which at run time.
template <typename Half>
struct Either {};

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
  using Parameter = std::conditional_t<kIsHalf<T>, Span<Either<T>>, Span>;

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
  void prefetch(int64_t i) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data_) + i * sizeof(T)));
  }

  static Vec<Acc> round_to_half(Vec<Acc> v) {
    if constexpr (kIsHalf<T>) return T::widen(T::narrow(v));
    return v;
  }

 private:
  T* data_ = nullptr;
};

template <typename Half>
class Span<Either<Half>> {
 public:
  using Acc = float;
  using Parameter = Span;

  Span() = default;
  explicit Span(Array array, int64_t offset = 0)
      : data_(array.data ? static_cast<char*>(array.data) + offset * size_of(array.dtype)
                         : nullptr),
        is_half_(array.dtype != DType::Float32) {}

  explicit operator bool() const { return data_ != nullptr; }

  Floats load(int64_t i, auto lanes) const {
    return is_half_ ? as<Half>().load(i, lanes) : as<float>().load(i, lanes);
  }
  Floats store(int64_t i, Floats v, auto lanes) const {
    return is_half_ ? as<Half>().store(i, v, lanes) : as<float>().store(i, v, lanes);
  }
  void prefetch(int64_t i) const { as<Half>().prefetch(is_half_ ? i : 2 * i); }
  static Floats round_to_half(Floats v) { return Span<Half>::round_to_half(v); }

 private:
  template <typename T>
  Span<T> as() const {
    return Span<T>(static_cast<T*>(data_));
  }

  void* data_ = nullptr;
  bool is_half_ = false;
};

template <typename T>
WARPNORM_INLINE Span<T> row_of(const Rows& rows, int64_t row, int64_t column = 0) {
  return Span<T>(Array{rows.data, rows.dtype}, rows.offset(row) + column);
}

// Calls f.operator()<T>() with the storage type of a call's full-size operands.
template <typename F>
void visit_storage(Types types, const F& f) {
  switch (types.narrowest) {
    case DType::Float32:
      return f.template operator()<float>();
    case DType::BFloat16:
      return types.mixed ? f.template operator()<Either<BFloat16>>()
                         : f.template operator()<BFloat16>();
    case DType::Float16:
      return types.mixed ? f.template operator()<Either<Float16>>()
                         : f.template operator()<Float16>();
    case DType::Float64:
      if constexpr (kVectorBytes == 16) f.template operator()<double>();
  }
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
