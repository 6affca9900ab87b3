// Activations, gated or not.
#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/relu6.h>

#include "ops/checks.h"
#include "ops/fused.h"
#include "ops/nested.h"
#include "ops/public/op.h"

namespace warpnorm::ops {
namespace {

// The types and layouts that torch's activations take and no kernel can read. Otherwise absent.
Tensor activate_unreadable(const Tensor& input, Name kind) {
  if (input.is_floating_point() && is_dense(input)) return {};
  check_storage("input", input);
  const bool opaque = input.is_quantized() || input.is_mkldnn();
  if (kind == formula::Relu::name) {
    if (!input.is_complex() && input.scalar_type() != at::kBool) return input.relu();
  } else if (kind == formula::Relu6::name) {
    if (input.is_quantized() ||
        (is_dense(input) && c10::isIntegralType(input.scalar_type(), false)))
      return at::relu6(input);
  } else if (kind == formula::Silu::name) {
    if (input.is_complex()) return input * input.sigmoid();
  } else if (opaque && (kind == formula::Gelu::name || kind == formula::GeluTanh::name)) {
    return at::gelu(input, kind == formula::Gelu::name ? "none" : "tanh");
  }
  return {};
}

Name gelu_kind(Name approximate) {
  TORCH_CHECK(approximate == "none" || approximate == "tanh",
              "warpnorm: approximate must be 'none' or 'tanh', but is '", approximate, "'");
  return approximate == "tanh" ? formula::GeluTanh::name : formula::Gelu::name;
}

}  // namespace
}  // namespace warpnorm::ops

namespace warpnorm {

WARPNORM_OP(Tensor, activation, (Tensor, input), (Name, kind), (OptionalTensor, bias, None)) {
  const bool biased = value(bias).defined();
  if (input.is_nested()) {
    return std::get<0>(map_nested(input, "", {}, biased, [&](const Tensor& x, const Tensor&) {
      return Pair(activation(x, kind, bias), Tensor());
    }));
  }
  if (!biased) {
    if (Tensor output = activate_unreadable(input, kind); output.defined()) return output;
  }
  return run(pointwise_call(kStep<BiasedActivation>, input, value(bias), Form::Apart, kind)).output;
}

WARPNORM_OP(Tensor, gated_activation, (Tensor, gate), (OptionalTensor, up, None),
            (FirstKeyword<Name>, kind), (std::optional<double>, limit, None),
            (double, up_offset, 0.0), (bool, interleaved, False)) {
  const bool packed = !value(up).defined();
  if (gate.is_nested()) {
    return std::get<0>(map_nested(gate, "up", value(up), packed, [&](auto& x, auto& y) {
      return Pair(gated_activation(x, optional(y), kind, limit, up_offset, interleaved), Tensor());
    }));
  }
  const double bound = limit.value_or(std::numeric_limits<double>::infinity());
  TORCH_CHECK(bound > 0, "warpnorm: limit must be positive, but is ", bound);
  TORCH_CHECK(packed || !interleaved,
              "warpnorm: interleaved needs up packed into the gate, but up is a tensor of its own");
  const bool clamped = limit || up_offset != 0 || interleaved;
  Call call =
      pointwise_call(clamped ? kStep<ClampedActivation> : kStep<GatedActivation>, gate, value(up),
                     interleaved ? Form::Pairs
                     : packed    ? Form::Halves
                                 : Form::Apart,
                     kind);
  if (clamped) {
    call.options[kLimit] = bound;
    call.options[kUpOffset] = up_offset;
  }
  return run(call).output;
}

WARPNORM_OP(Tensor, relu, (Tensor, input)) { return activation(input, formula::Relu::name, {}); }

WARPNORM_OP(Tensor, relu6, (Tensor, input)) { return activation(input, formula::Relu6::name, {}); }

WARPNORM_OP(Tensor, silu, (Tensor, input)) { return activation(input, formula::Silu::name, {}); }

WARPNORM_OP(Tensor, hardswish, (Tensor, input)) {
  return activation(input, formula::Hardswish::name, {});
}

WARPNORM_OP(Tensor, gelu, (Tensor, input), (Name, approximate, "none")) {
  return activation(input, gelu_kind(approximate), {});
}

WARPNORM_OP(Tensor, swiglu, (Tensor, gate), (OptionalTensor, up, None)) {
  return gated_activation(gate, up, formula::Silu::name, {}, 0, false);
}

WARPNORM_OP(Tensor, geglu, (Tensor, gate), (OptionalTensor, up, None),
            (Name, approximate, "none")) {
  return gated_activation(gate, up, gelu_kind(approximate), {}, 0, false);
}

}  // namespace warpnorm
