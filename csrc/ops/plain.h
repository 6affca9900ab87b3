// Building blocks of the plain definitions, in elementary ATen ops. torch's fused norms and
// activations are avoided: some have wrong higher derivatives, or lose the tails.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include "ops/layouts.h"

namespace warpnorm::ops::plain {

// To the accumulator type.
inline Tensor widen(const Tensor& x) { return x.to(accumulator_type(x.scalar_type())); }

// Means keep their dimensions.
struct Normalised {
  Tensor xhat, mean, variance;
};

Normalised normalise(const Tensor& x, at::IntArrayRef dims, bool centered, double eps,
                     double floor = 0);

// x over its Euclidean length.
Tensor unit_length(const Tensor& x, at::IntArrayRef dims);

Tensor activate(const Tensor& x, Activation kind);

// The numbers that kernels draw for each element of `input`.
Tensor uniform(const Tensor& input, const Tensor& key);

// On x's device. `where` would copy a number there, which waits for the GPU and cannot be captured.
inline Tensor beside(const Tensor& x, const Tensor& value) {
  return value.device() == x.device() ? value : x.new_zeros({}) + value;
}

// The policy of core/step.h on whole tensors. With it, a step's formulas are its plain definition.
template <typename Acc>
struct Math {
  using Scalar = Acc;
  using Value = Tensor;

  static Tensor splat(double x) {
    return at::scalar_tensor(x, c10::CppTypeToScalarType<Acc>::value);
  }
  static Tensor fma(const Tensor& a, const Tensor& b, const Tensor& c) { return a * b + c; }
  static Tensor at_least(const Tensor& x, const Tensor& bound) {
    return at::where(kClampSlopesAtBound ? x < bound : x <= bound, beside(x, bound), x);
  }
  static Tensor at_most(const Tensor& x, const Tensor& bound) {
    return at::where(kClampSlopesAtBound ? x > bound : x >= bound, beside(x, bound), x);
  }
  static Tensor zero_if_less(const Tensor& a, const Tensor& b, const Tensor& value) {
    return at::where(a < b, 0, beside(a, value));
  }
  static Tensor activate(Activation kind, const Tensor& x) { return plain::activate(x, kind); }
  static Tensor activate(auto formula, const Tensor& x) { return activate(formula.kind, x); }
};

// The `at` of core/step.h, for all elements at once.
template <typename Acc, bool Centered>
struct At {
  using Math = plain::Math<Acc>;
  static constexpr bool kCentered = Centered, kMixed = true;

  Arguments args;
  std::array<Tensor, kReads> operands;
  Tensor drawn;  // If present, it stands for the random numbers.
  mutable Gradients gradients;

  template <typename Operand>
  bool has(Operand /*operand*/) const {
    return operands[Operand::slot].defined();
  }
  template <typename Operand>
  Tensor read(Operand operand) const {
    if (!has(operand)) return Math::splat(Operand::absent);
    return Operand::template adjust<Math>(widen(operands[Operand::slot]), args);
  }
  // Autograd sums it to the operand's shape.
  template <typename Operand>
  void gradient(Operand /*operand*/, const Tensor& term, const auto&... factor) const {
    gradients[Operand::slot] = (term * ... * factor);
  }
  Tensor round_to_half(const Tensor& x) const {
    if (size_of(args.types.narrowest) != 2) return x;
    const ScalarType half = args.types.narrowest == DType::Float16 ? at::kHalf : at::kBFloat16;
    return x + (x.detach().to(half) - x.detach());
  }
  template <typename Key>
  Tensor uniform(Key /*key*/) const {
    return drawn.defined() ? drawn : plain::uniform(operands[kInput], operands[Key::slot]);
  }
};

// Calls f(at) for a call.
void with_at(const Call& call, Types types, const auto& f) {
  const auto with = [&]<typename Acc, bool Centered>() {
    At<Acc, Centered> at{{.types = types}, call.operands, {}, {}};
    describe_settings(at.args, call);
    f(at);
  };
  if (call.input().scalar_type() == at::kDouble) {
    call.centered() ? with.template operator()<double, true>()
                    : with.template operator()<double, false>();
  } else {
    call.centered() ? with.template operator()<float, true>()
                    : with.template operator()<float, false>();
  }
}

}  // namespace warpnorm::ops::plain
