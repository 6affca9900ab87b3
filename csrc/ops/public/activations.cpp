// Activations, gated or not.
#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>

#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/fused.h"
#include "ops/nested.h"

namespace warpnorm::ops {
namespace {

// The types and layouts that torch's activations take and no kernel can read. Otherwise absent.
Tensor activate_unreadable(const Tensor& input, std::string_view kind) {
  if (input.is_floating_point() && is_dense(input)) return {};
  check_storage("input", input);
  const bool opaque = input.is_quantized() || input.is_mkldnn();
  if (kind == formula::Relu::name) {
    if (!input.is_complex() && input.scalar_type() != at::kBool) return input.relu();
  } else if (kind == formula::Silu::name) {
    if (input.is_complex()) return input * input.sigmoid();
  } else if (opaque && (kind == formula::Gelu::name || kind == formula::GeluTanh::name)) {
    return at::gelu(input, kind == formula::Gelu::name ? "none" : "tanh");
  }
  return {};
}

std::string_view gelu_kind(std::string_view approximate) {
  TORCH_CHECK(approximate == "none" || approximate == "tanh",
              "warpnorm: approximate must be 'none' or 'tanh', but is '", approximate, "'");
  return approximate == "tanh" ? formula::GeluTanh::name : formula::Gelu::name;
}

Tensor activation(const Tensor& input, std::string_view kind, const OptionalTensor& bias) {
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

Tensor gated_activation(const Tensor& gate, const OptionalTensor& up, std::string_view kind,
                        std::optional<double> limit, double up_offset, bool interleaved) {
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
  call.options[kLimit] = bound;
  call.options[kUpOffset] = up_offset;
  return run(call).output;
}

Tensor relu(const Tensor& input) { return activation(input, formula::Relu::name, {}); }

Tensor silu(const Tensor& input) { return activation(input, formula::Silu::name, {}); }

Tensor gelu(const Tensor& input, std::string_view approximate) {
  return activation(input, gelu_kind(approximate), {});
}

Tensor swiglu(const Tensor& gate, const OptionalTensor& up) {
  return gated_activation(gate, up, formula::Silu::name, {}, 0, false);
}

Tensor geglu(const Tensor& gate, const OptionalTensor& up, std::string_view approximate) {
  return gated_activation(gate, up, gelu_kind(approximate), {}, 0, false);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpnorm, library) {
  define_public<relu>(library, "relu(Tensor input) -> Tensor");
  define_public<gelu>(library, "gelu(Tensor input, str approximate='none') -> Tensor");
  define_public<silu>(library, "silu(Tensor input) -> Tensor");
  define_public<activation>(library,
                            "activation(Tensor input, str kind, Tensor? bias=None) -> Tensor");
  define_public<gated_activation>(
      library,
      "gated_activation(Tensor gate, Tensor? up=None, *, str kind, float? limit=None, "
      "float up_offset=0.0, bool interleaved=False) -> Tensor");
  define_public<swiglu>(library, "swiglu(Tensor gate, Tensor? up=None) -> Tensor");
  define_public<geglu>(library,
                       "geglu(Tensor gate, Tensor? up=None, str approximate='none') -> Tensor");
}

}  // namespace warpnorm::ops
