// Instructions for which the PTX ISA gives only a bound on the error. Each returns the correctly
// rounded result or, as Settings::lean asks, the furthest that its bound allows. The ISA's special
// cases stay exact: results of zero, infinity and NaN, 2^0, and the tanh of a subnormal.
#include <algorithm>
#include <cmath>
#include <limits>

#include "emulator/device.h"
#include "emulator/instructions/table.h"

namespace host_runner {
namespace {

template <typename T>
T within_ulps(T nearest, int ulps) {
  using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  if (nearest == 0 || !std::isfinite(nearest)) return nearest;
  const Bits moved = std::bit_cast<Bits>(std::fabs(nearest)) + settings.lean * ulps;
  const Bits largest = std::bit_cast<Bits>(std::numeric_limits<T>::max());
  return std::copysign(std::bit_cast<T>(std::clamp<Bits>(moved, 0, largest)), nearest);
}

float within_relative(double exact, double bound) {
  const auto end = static_cast<float>(exact * (1 + settings.lean * bound));
  const bool overshot = std::fabs(end - exact) > bound * std::fabs(exact);
  return overshot ? std::nextafter(end, static_cast<float>(exact)) : end;
}

}  // namespace

void define_approximate_instructions() {
  const auto single = [](const char* opcode, auto f) { define_with_ftz<float>(opcode, f); };
  single("rcp.approx.f32", [](float a) { return within_ulps(1 / a, 1); });
  single("div.approx.f32", [](float a, float b) {
    return std::fabs(b) > 0x1p126f ? a * std::copysign(0.0f, b) : within_ulps(a / b, 2);
  });
  single("div.full.f32", [](float a, float b) { return within_ulps(a / b, 2); });
  single("ex2.approx.f32", [](float a) {
    return a == 0 ? 1 : within_ulps(static_cast<float>(std::exp2(double{a})), 2);
  });
  single("rsqrt.approx.f32",
         [](float a) { return within_relative(1 / std::sqrt(double{a}), std::exp2(-22.9)); });
  define("tanh.approx.f32", [](float a) {
    return std::isnormal(a) ? within_relative(std::tanh(double{a}), 0x1p-11) : std::tanh(a);
  });
  // This one is a subroutine, and the ISA gives it no bound. It leans by one ulp.
  define("rsqrt.approx.f64", [](double a) {
    return within_ulps(static_cast<double>(1 / std::sqrt(static_cast<long double>(a))), 1);
  });
  // The ISA gives no bound here either. It works on the upper words alone, and flushes subnormals.
  define("rcp.approx.ftz.f64", [](uint64_t a) {
    const auto upper = [](uint64_t bits) {
      return bits & (bits << 1 >> 53 ? ~0ull << 32 : 1ull << 63);
    };
    const double result = value_of<double>(upper(bits_of(1 / value_of<double>(upper(a)))));
    return bits_of(result) + (std::isnormal(result) ? int64_t{settings.lean} << 32 : 0);
  });
}

}  // namespace host_runner
