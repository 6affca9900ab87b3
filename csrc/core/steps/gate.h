// RMSNorm with a gate: rms_norm(input) * f(gate), or rms_norm(input * f(gate)).
#pragma once

#include "core/steps/affine.h"

namespace warpnorm {

using GateActivations = ActivationTable<formula::Silu, formula::Sigmoid>;

// Each group of a token is a row, with its own part of the weight.
struct GroupWeight : Operand<1, Extent::Sample> {
  static constexpr const char* name = "weight";
  static constexpr double absent = 1;
};

struct Gate : Operand<3, Extent::Element> {
  static constexpr const char* name = "gate";
  static constexpr bool required = true;
};

struct GatedNorm : Affine<GroupWeight> {
  using Operands = List<Input, GroupWeight, Gate>;
  using Saved = Operands;
  static constexpr bool kMayCenter = false;

 protected:
  template <typename At, typename M = typename At::Math>
  static WARPNORM_INLINE ValueAt<At> opening(const At& at) {
    const auto gate = at.read(Gate{});
    if (at.args.activation == Activation::Silu) return M::activate(formula::Silu{}, gate);
    return M::activate(formula::Sigmoid{}, gate);
  }

  // Also reports the gate's gradient, from that of the opening. The two share an exponential.
  template <typename At, typename M = typename At::Math>
  static WARPNORM_INLINE ValueAt<At> opening(const At& at, ValueAt<At> grad) {
    auto gate = at.read(Gate{});
    const auto open = [&](auto formula) {
      grad = M::differentiate(formula, gate, grad);
      gate = M::activate(formula, gate);
    };
    at.args.activation == Activation::Silu ? open(formula::Silu{}) : open(formula::Sigmoid{});
    at.gradient(Gate{}, grad);
    return gate;
  }
};

struct GateLastNorm : GatedNorm {
  static constexpr const char* name = "gate_last";

  template <typename At>
  static WARPNORM_INLINE ValueAt<At> finish(const At& at, ValueAt<At> xhat) {
    return Affine::finish(at, xhat) * opening(at);
  }
  template <typename At>
  static WARPNORM_INLINE ValueAt<At> finish_backward(const At& at, ValueAt<At> xhat,
                                                     ValueAt<At> grad) {
    const auto open = opening(at, grad * (xhat * at.read(GroupWeight{})));
    return Affine::finish_backward(at, xhat, grad * open);
  }
};

struct GateFirstNorm : GatedNorm {
  static constexpr const char* name = "gate_first";

  template <typename At>
  static WARPNORM_INLINE ValueAt<At> source(const At& at) {
    return at.read(Input{}) * opening(at);
  }
  template <typename At>
  static WARPNORM_INLINE void source_backward(const At& at, ValueAt<At> grad) {
    at.gradient(Input{}, grad * opening(at, grad * at.read(Input{})));
  }
};

}  // namespace warpnorm
