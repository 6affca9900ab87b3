// Formats keep storage types out of the kernels. A format F has
//   Acc, kSize        the arithmetic type, and the elements in a pack
//   kAligned, kMixed  whether a pack is one access, and whether operands may differ in type
//   Math              the policy for formulas on Values
//   Raw, Values       a pack as it is stored, and as kSize values of Acc
//   bytes             the size of one stored element
//   read, write       between memory and Raw
//   widen, narrow     between Raw and Values
//   with_fixed_type   a Raw that widens as DType::Float32 whatever its type was, with no branch
//   Parameters        the format of a weight or bias, whose type may differ from the data's
//   parameter         Values from a weight or bias, read and widened at once.
// Reading and widening are apart so that a thread can issue many loads before it waits for one.
#pragma once

#include <cstring>
#include <type_traits>

#include "cuda/packs.cuh"
#include "cuda/plan.h"

namespace warpnorm::cuda {

// ---- N elements of one storage type T, in 32-bit words ----

template <typename T, int N, bool Aligned>
struct Storage {
  static constexpr bool kHalf = sizeof(T) == 2;
  static constexpr int kWords = kHalf ? (N + 1) / 2 : N;
  using Bits = std::conditional_t<kHalf, uint16_t, uint32_t>;
  using Words = Pack<uint32_t, kWords>;

  // Raw has at least kWords words. Any others are left alone.
  template <typename Raw>
  static WARPNORM_DEVICE void read(const void* data, int64_t index, Raw& raw) {
    const Bits* address = static_cast<const Bits*>(data) + index;
    if constexpr (Aligned && N > 1) {
      const Words words = load(reinterpret_cast<const Words*>(address));
      unrolled<kWords>([&](int i) { raw[i] = words[i]; });
    } else if constexpr (kHalf && N > 1) {
      unrolled<kWords>([&](int i) {
        raw[i] = load(address + 2 * i) | uint32_t{load(address + 2 * i + 1)} << 16;
      });
    } else {
      unrolled<N>([&](int i) { raw[i] = load(address + i); });
    }
  }

  template <typename Raw>
  static WARPNORM_DEVICE void write(void* data, int64_t index, const Raw& raw) {
    Bits* address = static_cast<Bits*>(data) + index;
    if constexpr (Aligned && N > 1) {
      Words words;
      unrolled<kWords>([&](int i) { words[i] = raw[i]; });
      store(reinterpret_cast<Words*>(address), words);
    } else {
      unrolled<N>([&](int i) { store(address + i, bits(raw, i)); });
    }
  }

  template <typename Raw>
  static WARPNORM_DEVICE void widen(const Raw& raw, float* values) {
    unrolled<N>([&](int i) {
      if constexpr (std::is_same_v<T, __half>) {
        values[i] = __half2float(__half_raw{bits(raw, i)});
      } else if constexpr (kHalf) {
        values[i] = __uint_as_float(i % 2 ? raw[i / 2] & 0xffff0000u : raw[i / 2] << 16);
      } else {
        values[i] = __uint_as_float(raw[i]);
      }
    });
  }

  template <typename Raw>
  static WARPNORM_DEVICE void narrow(const float* values, Raw& raw) {
    unrolled<kWords>([&](int i) {
      if constexpr (std::is_same_v<T, __half>) {
        raw[i] = word(__floats2half2_rn(values[2 * i], values[(2 * i + 1) % N]));
      } else if constexpr (kHalf) {
        raw[i] = word(__floats2bfloat162_rn(values[2 * i], values[(2 * i + 1) % N]));
      } else {
        raw[i] = __float_as_uint(values[i]);
      }
    });
  }

 private:
  template <typename Raw>
  static WARPNORM_DEVICE Bits bits(const Raw& raw, int i) {
    return kHalf ? raw[i / 2] >> (i % 2 * 16) : raw[i];
  }
  template <typename Pair>
  static WARPNORM_DEVICE uint32_t word(Pair pair) {
    uint32_t result;
    memcpy(&result, &pair, sizeof result);
    return result;
  }
};

// ---- Formats ----

template <int N, bool Aligned>
struct Floats;

// Every full-size operand has the half type T.
template <typename T, bool Aligned>
struct Halves {
  static constexpr int kSize = 8;
  static constexpr bool kAligned = Aligned, kMixed = false;
  using Math = PackMath<float, kSize>;
  using Acc = float;
  using Raw = Pack<uint32_t, 4>;
  using Values = Pack<float, kSize>;
  using Parameters = Floats<kSize, Aligned>;
  using Stored = Storage<T, kSize, Aligned>;

  static WARPNORM_DEVICE int bytes(DType) { return sizeof(T); }
  static WARPNORM_DEVICE Raw read(Array array, int64_t index) {
    Raw raw;
    Stored::read(array.data, index, raw);
    return raw;
  }
  static WARPNORM_DEVICE void write(Array array, int64_t index, const Raw& raw) {
    Stored::write(array.data, index, raw);
  }
  static WARPNORM_DEVICE Values widen(const Raw& raw, DType) {
    Values values;
    Stored::widen(raw, values.elements);
    return values;
  }
  static WARPNORM_DEVICE Raw narrow(const Values& values, DType) {
    Raw raw;
    Stored::narrow(values.elements, raw);
    return raw;
  }
  static WARPNORM_DEVICE Raw with_fixed_type(const Raw& raw, DType) { return raw; }
  static WARPNORM_DEVICE Values parameter(Array array, int64_t index) {
    if (array.dtype != DType::Float32) return widen(read(array, index), array.dtype);
    using Wide = Storage<float, 4, Aligned>;
    Values values;
    unrolled<2>([&](int half) {
      Raw raw;
      Wide::read(array.data, index + 4 * half, raw);
      Wide::widen(raw, values.elements + 4 * half);
    });
    return values;
  }
};

// Each operand is float or a half type, as known at run time. Wider data leaves twice the time per
// element, which pays for the branches. Four elements keep accesses to either width coalesced.
template <int N, bool Aligned>
struct Floats {
  static constexpr int kSize = N;
  static constexpr bool kAligned = Aligned, kMixed = true;
  using Math = PackMath<float, kSize>;
  using Acc = float;
  using Raw = Pack<uint32_t, N>;
  using Values = Pack<float, N>;
  using Parameters = Floats;
  template <typename T>
  using Stored = Storage<T, N, Aligned>;

  static WARPNORM_DEVICE int bytes(DType dtype) { return dtype == DType::Float32 ? 4 : 2; }
  static WARPNORM_DEVICE Raw read(Array array, int64_t index) {
    Raw raw{};
    if (array.dtype == DType::Float32) {
      Stored<float>::read(array.data, index, raw);
    } else {
      Stored<__half>::read(array.data, index, raw);
    }
    return raw;
  }
  static WARPNORM_DEVICE void write(Array array, int64_t index, const Raw& raw) {
    if (array.dtype == DType::Float32) {
      Stored<float>::write(array.data, index, raw);
    } else {
      Stored<__half>::write(array.data, index, raw);
    }
  }
  static WARPNORM_DEVICE Values widen(const Raw& raw, DType dtype) {
    Values values;
    visit(dtype, [&](auto stored) { stored.widen(raw, values.elements); });
    return values;
  }
  static WARPNORM_DEVICE Raw narrow(const Values& values, DType dtype) {
    Raw raw{};
    visit(dtype, [&](auto stored) { stored.narrow(values.elements, raw); });
    return raw;
  }
  static WARPNORM_DEVICE Raw with_fixed_type(const Raw& raw, DType dtype) {
    return narrow(widen(raw, dtype), DType::Float32);
  }
  static WARPNORM_DEVICE Values parameter(Array array, int64_t index) {
    return widen(read(array, index), array.dtype);
  }

 private:
  template <typename F>
  static WARPNORM_DEVICE void visit(DType dtype, F&& f) {
    if (dtype == DType::Float32) {
      f(Stored<float>{});
    } else if (dtype == DType::BFloat16) {
      f(Stored<__nv_bfloat16>{});
    } else {
      f(Stored<__half>{});
    }
  }
};

struct Doubles {
  static constexpr int kSize = 1;
  static constexpr bool kAligned = true, kMixed = false;
  using Math = PackMath<double, kSize>;
  using Acc = double;
  using Raw = Pack<double, 1>;
  using Values = Raw;
  using Parameters = Doubles;

  static WARPNORM_DEVICE int bytes(DType) { return sizeof(double); }
  static WARPNORM_DEVICE Raw read(Array array, int64_t index) {
    return load(static_cast<const Raw*>(array.data) + index);
  }
  static WARPNORM_DEVICE void write(Array array, int64_t index, const Raw& raw) {
    store(static_cast<Raw*>(array.data) + index, raw);
  }
  static WARPNORM_DEVICE Values widen(const Raw& raw, DType) { return raw; }
  static WARPNORM_DEVICE Raw narrow(const Values& values, DType) { return values; }
  static WARPNORM_DEVICE Raw with_fixed_type(const Raw& raw, DType) { return raw; }
  static WARPNORM_DEVICE Values parameter(Array array, int64_t index) { return read(array, index); }
};

// ---- Built on any format ----

template <typename F>
WARPNORM_DEVICE void write_values(Array array, int64_t index, const typename F::Values& values) {
  F::write(array, index, F::narrow(values, array.dtype));
}

// Keeps a pack from being widened once for all its uses, which would take twice the registers.
template <typename T, int N>
WARPNORM_DEVICE Pack<T, N> afresh(Pack<T, N> raw) {
  if constexpr (std::is_same_v<T, uint32_t>) unrolled<N>([&](int i) { raw[i] = afresh(raw[i]); });
  return raw;
}

// One pack of an optional weight or bias.
template <typename F>
WARPNORM_DEVICE typename F::Values parameter_or(typename F::Acc absent, Array array,
                                                int64_t index) {
  return array.data ? F::parameter(array, index) : F::Math::splat(absent);
}

template <typename Acc>
using Scalars = std::conditional_t<std::is_same_v<Acc, double>, Doubles, Floats<1, true>>;

// One element of an optional array.
template <typename Acc>
WARPNORM_DEVICE Acc scalar_or(Acc absent, Array array, int64_t index) {
  return parameter_or<Scalars<Acc>>(absent, array, index)[0];
}

// The same in two steps, so that the load can be in flight with others.
template <typename Acc>
class PendingScalar {
 public:
  PendingScalar() = default;
  WARPNORM_DEVICE PendingScalar(const Array& array, int64_t index) {
    if (array.data) raw_ = Scalars<Acc>::read(array, index);
  }
  WARPNORM_DEVICE Acc value_or(Acc absent, const Array& array) const {
    return array.data ? Scalars<Acc>::widen(raw_, array.dtype)[0] : absent;
  }

 private:
  typename Scalars<Acc>::Raw raw_{};
};

template <typename Acc>
WARPNORM_DEVICE void write_scalar(Array array, int64_t index, Acc value) {
  if (array.data) write_values<Scalars<Acc>>(array, index, {value});
}

// ---- From a plan's packing to a format ----

template <bool Aligned = true, typename F>
void visit_format(const Packing& packing, F&& f) {
  if (packing.dtype == DType::Float64) return f(Doubles{});
  if (packing.dtype == DType::BFloat16) return f(Halves<__nv_bfloat16, Aligned>{});
  if (packing.dtype == DType::Float16) return f(Halves<__half, Aligned>{});
  if (packing.size == 4) return f(Floats<4, Aligned>{});
  f(Floats<1, true>{});
}

template <typename F>
void visit_row_format(const Packing& packing, F&& f) {
  packing.aligned ? visit_format<true>(packing, f) : visit_format<false>(packing, f);
}

}  // namespace warpnorm::cuda
