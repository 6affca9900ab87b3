// Activations, gated or not. Each is a function of the input and one more operand, its Partner.
#pragma once

#include "core/step.h"

namespace warpnorm {

inline constexpr int kPartner = 1;

template <typename V>
struct PointwiseGradients {
  V input, partner;
};

struct ActivationBias : Operand<kPartner, Extent::Column> {
  static constexpr const char* name = "bias";
};

// Absent from a call whose input holds both.
struct Up : Operand<kPartner, Extent::Element> {
  static constexpr const char* name = "up";
};

struct GateInput : Input {
  static constexpr const char* name = "gate";
};

// f(input + bias)
struct BiasedActivation {
  static constexpr const char* name = "activation";
  static constexpr Family family = Family::Pointwise;
  static constexpr bool kSpecialised = true;
  using Partner = ActivationBias;
  using Operands = List<Input, Partner>;
  using Saved = Operands;

  template <typename M, typename Formula, typename V>
  static WARPNORM_INLINE V forward(const Arguments& /*args*/, Formula f, V input, V bias) {
    return M::activate(f, input + bias);
  }
  template <typename M, typename Formula, typename V>
  static WARPNORM_INLINE PointwiseGradients<V> backward(const Arguments& /*args*/, Formula f,
                                                        V input, V bias, V grad) {
    grad = M::differentiate(f, input + bias, grad);
    return {grad, grad};
  }
};

// f(gate) * up
struct GatedActivation {
  static constexpr const char* name = "gated_activation";
  static constexpr Family family = Family::Pointwise;
  static constexpr bool kSpecialised = true;
  using Partner = Up;
  using Operands = List<GateInput, Partner>;
  using Saved = Operands;

  template <typename M, typename Formula, typename V>
  static WARPNORM_INLINE V forward(const Arguments& /*args*/, Formula f, V gate, V up) {
    return M::activate(f, gate) * up;
  }
  // The compiler lets the formula and its derivative share their exponential.
  template <typename M, typename Formula, typename V>
  static WARPNORM_INLINE PointwiseGradients<V> backward(const Arguments& /*args*/, Formula f,
                                                        V gate, V up, V grad) {
    return {M::differentiate(f, gate, grad * up), M::activate(f, gate) * grad};
  }
};

// Options. The limit may be infinite.
inline constexpr int kLimit = 0, kUpOffset = 1;
// The largest value that passes its gradient: the limit, or the number below it. The op layer sets
// it at each launch, from what the installed torch's clamp does.
inline constexpr int kLastSloped = 2;

// f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset). Only this one takes paired input.
struct ClampedActivation : GatedActivation {
  static constexpr const char* name = "clamped_activation";
  static constexpr bool kSpecialised = false;

  template <typename M, typename Formula, typename V>
  static WARPNORM_INLINE V forward(const Arguments& args, Formula f, V gate, V up) {
    return GatedActivation::forward<M>(args, f, M::at_most(gate, option<M>(args, kLimit)),
                                       clamped<M>(args, up));
  }
  template <typename M, typename Formula, typename V>
  static WARPNORM_INLINE PointwiseGradients<V> backward(const Arguments& args, Formula f, V gate,
                                                        V up, V grad) {
    const auto inside = GatedActivation::backward<M>(
        args, f, M::at_most(gate, option<M>(args, kLimit)), clamped<M>(args, up), grad);
    const V last = option<M>(args, kLastSloped);
    return {M::zero_if_less(last, gate, inside.input),
            M::zero_if_less(last, M::abs(up), inside.partner)};
  }

 private:
  template <typename M, typename V>
  static WARPNORM_INLINE V clamped(const Arguments& args, V up) {
    const V limit = option<M>(args, kLimit);
    return M::at_least(M::at_most(up, limit), -limit) + option<M>(args, kUpOffset);
  }
};

}  // namespace warpnorm
