#include "ops/plain.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include <limits>
#include <numbers>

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

template <typename Formula>
Tensor activate(const Tensor& x, formula::SigmoidWeighted<Formula> /*formula*/) {
  return self_gated(x, [](const Tensor& u) {
    return (u * (Formula::linear + Formula::cubic * u * u)).sigmoid();
  });
}

Tensor activate(const Tensor& x, formula::Relu /*formula*/) { return at::where(x <= 0, 0, x); }

Tensor activate(const Tensor& x, formula::Relu2 /*formula*/) {
  return activate(x, formula::Relu{}).square();
}

Tensor activate(const Tensor& x, formula::Gelu /*formula*/) {
  return self_gated(x, [](const Tensor& u) { return (u / -std::numbers::sqrt2).erfc() / 2; });
}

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

Normalised normalise(const Tensor& x, at::IntArrayRef dims, bool centered, double eps) {
  Tensor deviation = x, mean;
  if (centered) {
    const Tensor pivot = x.detach().mean(dims, /*keepdim=*/true);
    deviation = x - pivot;
    const Tensor correction = deviation.mean(dims, /*keepdim=*/true);
    deviation = deviation - correction;
    mean = pivot + correction;
  }
  const Tensor variance = deviation.square().mean(dims, /*keepdim=*/true);
  const Tensor total = variance + eps;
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

}  // namespace warpnorm::ops::plain
