// Arithmetic that the float and the half instructions have in common.
#pragma once

#include <cmath>

namespace host_runner {

// a * b + c rounded to nearest, and a number with the sign of what the rounding left out.
struct Fused {
  float nearest;
  double rest;

  Fused(float a, float b, float c) : nearest(std::fma(a, b, c)) {
    const double product = double{a} * b, sum = product + c, added = sum - product;
    rest = (sum - nearest) + ((product - (sum - added)) + (c - added));
  }
};

// A NaN is passed over unless both are NaN, and -0 is less than +0.
template <typename T>
T minimum(T a, T b) {
  return b != b || a < b || (a == b && std::signbit(a)) ? a : b;
}

template <typename T>
T maximum(T a, T b) {
  return -minimum(-a, -b);
}

inline float minimum_or_nan(float a, float b) { return a != a || b != b ? NAN : minimum(a, b); }
inline float maximum_or_nan(float a, float b) { return a != a || b != b ? NAN : maximum(a, b); }

}  // namespace host_runner
