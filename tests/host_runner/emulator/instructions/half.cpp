// float16 and bfloat16, singly and in pairs, and pairs of fp8.
#include "emulator/instructions/rounding.h"
#include "emulator/instructions/table.h"

namespace host_runner {
namespace {

using u32 = uint32_t;

constexpr u32 kNaN = 0x7fff;

// `bits` without its last `dropped`, rounded to nearest even.
u32 rounded(u32 bits, int dropped) {
  return (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

struct BFloat16 {
  static constexpr const char* kName = ".bf16";

  static float widen(u32 bits) { return value_of<float>(bits << 16); }
  static u32 narrow(float x) { return x == x ? rounded(std::bit_cast<u32>(x), 16) : kNaN; }
};

struct Float16 {
  static constexpr const char* kName = ".f16";
  static constexpr u32 kInfinity = 0x7c00, kLeastNormal = 0x400, kRebias = (127 - 15) << 23;

  static float widen(u32 bits) {
    const u32 size = bits & 0x7fff;
    const u32 subnormal = std::bit_cast<u32>(static_cast<int>(size) * 0x1p-24f);
    const u32 other = (size << 13) + (size < kInfinity ? kRebias : 2 * kRebias);
    return value_of<float>((bits & 0x8000) << 16 | (size < kLeastNormal ? subnormal : other));
  }
  static u32 narrow(float x) {
    const float size = std::fabs(x);
    // The floats just above 0.5 are as far apart as the subnormal halves.
    const u32 subnormal = std::bit_cast<u32>(size + 0.5f) - std::bit_cast<u32>(0.5f);
    const u32 normal = rounded(std::bit_cast<u32>(size) - kRebias, 13);
    const u32 bits = size < 0x1p-14f ? subnormal : normal < kInfinity ? normal : kInfinity;
    return x == x ? (std::bit_cast<u32>(x) >> 16 & 0x8000) | bits : kNaN;
  }
};

// e4m3 has no infinity. What lies beyond its largest value becomes that.
u32 saturated_e4m3(float x) {
  constexpr u32 kRebias = (127 - 7) << 23;
  if (x != x) return 0x7f;
  const float size = std::fmin(std::fabs(x), 448.0f);
  const u32 bits = size < 0x1p-6f ? static_cast<u32>(std::nearbyint(size * 0x1p9f))
                                  : rounded(std::bit_cast<u32>(size) - kRebias, 20);
  return (std::signbit(x) ? 0x80 : 0) | bits;
}

// a * b + c, rounded to the neighbour whose last bit is odd, which then narrows without a second
// rounding error.
float fma_to_odd(float a, float b, float c) {
  const Fused fused(a, b, c);
  if (std::bit_cast<u32>(fused.nearest) & 1 || !(fused.rest < 0 || fused.rest > 0)) {
    return fused.nearest;
  }
  return std::nextafter(fused.nearest, fused.rest < 0 ? -INFINITY : INFINITY);
}

template <typename>
using Bits = u32;

// Defines `name` on one half and on a pair, from a function of floats.
template <typename Half, typename F, typename... Args>
void define_halves(const std::string& name, float (F::*)(Args...) const) {
  using One = decltype([](Bits<Args>... bits) { return Half::narrow(F{}(Half::widen(bits)...)); });
  define(name + Half::kName, One{});
  define(name + Half::kName + "x2",
         [](Bits<Args>... bits) { return One{}(bits >> 16 ...) << 16 | One{}(bits...); });
}

template <typename Half>
void define_type() {
  const auto arithmetic = []<typename F>(const char* name, F) {
    define_halves<Half>(name, &F::operator());
  };
  arithmetic("add{.rn,}", [](float a, float b) { return fma_to_odd(a, 1, b); });
  arithmetic("sub{.rn,}", [](float a, float b) { return fma_to_odd(b, -1, a); });
  arithmetic("mul{.rn,}", [](float a, float b) { return fma_to_odd(a, b, -0.0f); });
  arithmetic("fma.rn", [](float a, float b, float c) { return fma_to_odd(a, b, c); });
  arithmetic("neg", [](float a) { return -a; });
  arithmetic("abs", [](float a) { return std::fabs(a); });
  arithmetic("min", [](float a, float b) { return minimum(a, b); });
  arithmetic("max", [](float a, float b) { return maximum(a, b); });
  arithmetic("min.NaN", [](float a, float b) { return minimum_or_nan(a, b); });
  arithmetic("max.NaN", [](float a, float b) { return maximum_or_nan(a, b); });

  const std::string t = Half::kName;
  define("cvt.f32" + t, [](u32 a) { return Half::widen(a); });
  define("cvt.rn" + t + ".f32", [](float a) { return Half::narrow(a); });
  define("cvt.rn" + t + "x2.f32",
         [](float high, float low) { return Half::narrow(high) << 16 | Half::narrow(low); });
}

}  // namespace

void define_half_instructions() {
  define_type<BFloat16>();
  define_type<Float16>();
  define("cvt.rn.satfinite.e4m3x2.f32",
         [](float high, float low) { return saturated_e4m3(high) << 8 | saturated_e4m3(low); });
}

}  // namespace host_runner
