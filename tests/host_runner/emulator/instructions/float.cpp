// Correctly rounded arithmetic in float and double.
#include <limits>

#include "emulator/instructions/rounding.h"
#include "emulator/instructions/table.h"

namespace host_runner {
namespace {

template <typename T>
void define_arithmetic() {
  const auto define = [](const std::string& name, auto f) {
    define_with_ftz<T>(name + type<T>(), f);
  };
  // Without .rn, ptxas is free to fuse a product into a sum. The build's --fmad=false forbids it.
  define("add{.rn,}", [](T a, T b) { return a + b; });
  define("sub{.rn,}", [](T a, T b) { return a - b; });
  define("mul{.rn,}", [](T a, T b) { return a * b; });
  define("{fma,mad}.rn", [](T a, T b, T c) { return std::fma(a, b, c); });
  define("div.rn", [](T a, T b) { return a / b; });
  define("rcp.rn", [](T a) { return 1 / a; });
  define("sqrt.rn", [](T a) { return std::sqrt(a); });
  define("neg", [](T a) { return -a; });
  define("abs", [](T a) { return std::fabs(a); });
  define("min", [](T a, T b) { return minimum(a, b); });
  define("max", [](T a, T b) { return maximum(a, b); });
  host_runner::define("copysign" + type<T>(), [](T sign, T a) { return std::copysign(a, sign); });
  host_runner::define("testp.finite" + type<T>(), [](T a) { return std::isfinite(a); });
  host_runner::define("testp.infinite" + type<T>(), [](T a) { return std::isinf(a); });
  host_runner::define("testp.number" + type<T>(), [](T a) { return a == a; });
  host_runner::define("testp.notanumber" + type<T>(), [](T a) { return a != a; });
  host_runner::define("testp.normal" + type<T>(), [](T a) { return a == 0 || std::isnormal(a); });
  host_runner::define("testp.subnormal" + type<T>(),
                      [](T a) { return std::fpclassify(a) == FP_SUBNORMAL; });

  // A comparison that ends in u also holds if either side is NaN.
  define("setp.eq", [](T a, T b) { return a == b; });
  define("setp.ne", [](T a, T b) { return a < b || a > b; });
  define("setp.lt", [](T a, T b) { return a < b; });
  define("setp.le", [](T a, T b) { return a <= b; });
  define("setp.gt", [](T a, T b) { return a > b; });
  define("setp.ge", [](T a, T b) { return a >= b; });
  define("setp.equ", [](T a, T b) { return !(a < b || a > b); });
  define("setp.neu", [](T a, T b) { return a != b; });
  define("setp.ltu", [](T a, T b) { return !(a >= b); });
  define("setp.leu", [](T a, T b) { return !(a > b); });
  define("setp.gtu", [](T a, T b) { return !(a <= b); });
  define("setp.geu", [](T a, T b) { return !(a < b); });
  define("setp.nan", [](T a, T b) { return std::isunordered(a, b); });
  define("setp.num", [](T a, T b) { return !std::isunordered(a, b); });

  define("cvt.rni" + type<T>(), [](T a) { return std::nearbyint(a); });
  define("cvt.rzi" + type<T>(), [](T a) { return std::trunc(a); });
  define("cvt.rmi" + type<T>(), [](T a) { return std::floor(a); });
  define("cvt.rpi" + type<T>(), [](T a) { return std::ceil(a); });
  define("cvt.sat" + type<T>(), [](T a) -> T { return a > 1 ? 1 : a > 0 ? a : 0; });
}

template <typename Integer, typename T>
Integer saturated(T whole) {
  using Limits = std::numeric_limits<Integer>;
  // NaN becomes zero only between types of 32 bits, and otherwise the top bit alone.
  if (whole != whole)
    return sizeof(Integer) + sizeof(T) == 8 ? 0 : uint64_t{1} << (8 * sizeof(Integer) - 1);
  if (whole >= static_cast<T>(Limits::max())) return Limits::max();
  return whole <= static_cast<T>(Limits::min()) ? Limits::min() : static_cast<Integer>(whole);
}

template <typename T, typename Integer>
void define_conversion() {
  const std::string to_integer = type<Integer>() + type<T>();
  define("cvt.rn" + type<T>() + type<Integer>(), [](Integer a) { return static_cast<T>(a); });
  define("cvt.rni" + to_integer, [](T a) { return saturated<Integer>(std::nearbyint(a)); });
  define("cvt.rzi" + to_integer, [](T a) { return saturated<Integer>(std::trunc(a)); });
}

template <typename T>
void define_type() {
  define_arithmetic<T>();
  define_conversion<T, int32_t>();
  define_conversion<T, uint32_t>();
  define_conversion<T, int64_t>();
  define_conversion<T, uint64_t>();
}

float fma_rounded_down(float a, float b, float c) {
  const Fused negated(-a, b, -c);  // So that an exact zero gets the sign of this rounding.
  return negated.rest > 0 ? std::nextafter(-negated.nearest, -INFINITY) : -negated.nearest;
}

float sum_rounded_to_zero(float a, float b) {
  const Fused sum(a, 1, b);
  return sum.rest * sum.nearest < 0 ? std::nextafter(sum.nearest, 0.0F) : sum.nearest;
}

}  // namespace

void define_float_instructions() {
  define_type<float>();
  define_type<double>();
  define_with_ftz<float>("cvt.f64.f32", [](float a) { return double{a}; });
  define_with_ftz<float>("cvt.rn.f32.f64", [](double a) { return static_cast<float>(a); });
  define_with_ftz<float>("min.NaN.f32", [](float a, float b) { return minimum_or_nan(a, b); });
  define_with_ftz<float>("max.NaN.f32", [](float a, float b) { return maximum_or_nan(a, b); });
  define_with_ftz<float>("add.rz.f32", [](float a, float b) { return sum_rounded_to_zero(a, b); });
  define_with_ftz<float>("fma.rm.f32",
                         [](float a, float b, float c) { return fma_rounded_down(a, b, c); });
}

}  // namespace host_runner
