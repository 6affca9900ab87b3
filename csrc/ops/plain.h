// Building blocks of the plain definitions, in elementary ATen ops. torch's fused norms and
// activations are avoided: some have wrong higher derivatives, or lose the tails.
#pragma once

#include "ops/operands.h"

namespace warpnorm::ops::plain {

// To the accumulator type.
inline Tensor widen(const Tensor& x) { return x.to(accumulator_type(x.scalar_type())); }

// Means keep their dimensions.
struct Normalised {
  Tensor xhat, mean, variance;
};

Normalised normalise(const Tensor& x, at::IntArrayRef dims, bool centered, double eps);

// x over its Euclidean length.
Tensor unit_length(const Tensor& x, at::IntArrayRef dims);

Tensor activate(const Tensor& x, Activation kind);

}  // namespace warpnorm::ops::plain
