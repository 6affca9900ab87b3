#include "ops/plain.h"

#include <ATen/ops/arange.h>

#include <limits>
#include <numbers>

#include "core/random.h"

namespace warpnorm::ops::plain {
namespace {

// x * gate(x), for a gate that has reached 0 and 1 by the bound. The clamps keep infinity from
// meeting zero, and unlike at::clamp they pass a NaN's gradient on.
template <typename Gate>
Tensor self_gated(const Tensor& x, const Gate& gate) {
  constexpr double kBound = 1000;
  const Tensor saturated = x > kBound;
  const Tensor inside = at::where(saturated, kBound, at::where(x < -kBound, -kBound, x));
  return at::where(saturated, x, inside * gate(inside));
}

// The policy of core/activations.h on whole tensors. As in torch's ReLU, a bound has no slope.
struct FormulaMath {
  using Value = Tensor;

  static double splat(double x) { return x; }
  static Tensor abs(const Tensor& x) { return x.abs(); }
  static Tensor fma(const Tensor& a, const auto& b, const auto& c) { return a * b + c; }
  static Tensor reciprocal(const Tensor& x) { return x.reciprocal(); }
  static Tensor exp2(const Tensor& x) { return x.exp2(); }
  static Tensor where(const Tensor& c, const Tensor& a, const Tensor& b) { return a.where(c, b); }
  static Tensor at_least(const Tensor& x, double bound) { return at::where(x <= bound, bound, x); }
  static Tensor at_most(const Tensor& x, double bound) { return at::where(x >= bound, bound, x); }
};

// An activation is its own formula, unless that overflows on the way to its derivatives, or is a
// fit. Those follow.
template <typename Formula>
Tensor activate(const Tensor& x, Formula /*formula*/) {
  return Formula::template forward<FormulaMath>(x);
}

template <typename Formula>
  requires std::is_base_of_v<formula::SigmoidWeighted<Formula>, Formula>
Tensor activate(const Tensor& x, Formula /*formula*/) {
  return self_gated(x, [](const Tensor& u) {
    return (u * (Formula::linear + Formula::cubic * u * u)).sigmoid();
  });
}

Tensor activate(const Tensor& x, formula::Gelu /*formula*/) {
  return self_gated(x, [](const Tensor& u) { return (u / -std::numbers::sqrt2).erfc() / 2; });
}

Tensor activate(const Tensor& x, formula::Sigmoid /*formula*/) { return x.sigmoid(); }

// 32-bit unsigned integers, held in Long.
struct Words {
  Tensor bits;

  Words operator^(const Words& other) const { return {bits.bitwise_xor(other.bits)}; }
  Words operator+(const Words& other) const { return wrapped(bits + other.bits); }
  Words operator>>(unsigned count) const { return {bits.bitwise_right_shift(int64_t{count})}; }
  // As a signed factor, with which no product overflows.
  Words operator*(uint32_t factor) const { return wrapped(bits * static_cast<int32_t>(factor)); }
  static Words wrapped(const Tensor& bits) { return {bits.bitwise_and(int64_t{0xffffffff})}; }
};

// x / sqrt(squares). NaN where `squares` has overflowed, or where the mean square behind it, eps
// included, is below the normal range and has lost its digits.
Tensor divide_by_root(const Tensor& x, const Tensor& squares, const Tensor& mean_square) {
  const double smallest = x.scalar_type() == at::kDouble ? std::numeric_limits<double>::min()
                                                         : std::numeric_limits<float>::min();
  const Tensor poison = at::where(mean_square < smallest, std::numeric_limits<double>::quiet_NaN(),
                                  squares.detach() - squares.detach());
  // Dividing keeps derivatives in range where rsqrt's would underflow.
  return x / (squares + poison).sqrt();
}

}  // namespace

Normalised normalise(const Tensor& x, at::IntArrayRef dims, bool centered, double eps,
                     double floor) {
  Tensor deviation = x, mean;
  if (centered) {
    const Tensor pivot = x.detach().mean(dims, /*keepdim=*/true);
    deviation = x - pivot;
    const Tensor correction = deviation.mean(dims, /*keepdim=*/true);
    deviation = deviation - correction;
    mean = pivot + correction;
  }
  const Tensor variance = deviation.square().mean(dims, /*keepdim=*/true);
  const Tensor total = (floor > 0 ? variance.clamp_min(floor) : variance) + eps;
  return {divide_by_root(deviation, total, total), mean, variance};
}

Tensor unit_length(const Tensor& x, at::IntArrayRef dims) {
  const Tensor squares = x.square();
  return divide_by_root(x, squares.sum(dims, /*keepdim=*/true),
                        squares.detach().mean(dims, /*keepdim=*/true));
}

Tensor activate(const Tensor& x, Activation kind) {
  Tensor result = x;
  PointwiseActivations::visit(kind, [&](auto formula) { result = activate(x, formula); });
  return result;
}

Tensor uniform(const Tensor& input, const Tensor& key) {
  const Tensor index = at::arange(input.sym_numel(), at::device(input.device()).dtype(at::kLong));
  const Words drawn = random_bits(Words::wrapped(index), Words{index} >> 32U, Words::wrapped(key),
                                  Words{key} >> 32U);
  return drawn.bits.view_symint(input.sym_sizes()).to(accumulator_type(input.scalar_type())) *
         kUniformUnit;
}

}  // namespace warpnorm::ops::plain
