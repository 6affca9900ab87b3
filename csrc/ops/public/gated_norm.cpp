// RMSNorm with a gate.
#include "ops/dispatch.h"
#include "ops/fused.h"
#include "ops/nested.h"
#include "ops/public/row_norms.h"

namespace warpnorm::ops {
namespace {

Tensor gated_rms_norm(const Tensor& input, const Tensor& gate, c10::SymIntArrayRef shape,
                      const OptionalTensor& weight, std::optional<double> eps,
                      std::string_view kind, bool gate_first, int64_t groups,
                      bool round_before_scale, std::optional<ScalarType> out_dtype) {
  if (input.is_nested()) {
    return std::get<0>(
        map_nested(input, "gate", gate, std::ssize(shape), [&](const Tensor& x, const Tensor& g) {
          return Pair(gated_rms_norm(x, g, shape, weight, eps, kind, gate_first, groups,
                                     round_before_scale, out_dtype),
                      Tensor());
        }));
  }
  check_dense("input", input);
  Call call{.step = gate_first ? kStep<GateFirstNorm> : kStep<GateLastNorm>,
            .operands = {input, rms_weight(input, weight), {}, gate},
            .form = Form::Uncentered,
            .size = row_dims(input, shape),
            .activation = parse_activation<GateActivations>(kind),
            .eps = rms_eps(input, eps),
            .options = affine_options({}, 0, round_before_scale),
            .dtype = norm_dtype(false, input, out_dtype)};
  // The step alone would take a weight for each sample.
  OperandCheck("input", input).operand("weight", Extent::Column, call.operands[1], shape);
  if (groups == 1) return in_format_of(input, run(call).output);

  TORCH_CHECK(groups > 0 && shape.size() == 1 && shape[0] % groups == 0,
              "warpnorm: cannot split normalized_shape ", shape, " into ", groups,
              " groups: it must be one size that they divide");
  check_forward(call);
  for (Tensor& operand : call.operands) {
    if (operand.defined()) operand = operand.unflatten_symint(-1, {groups, shape[0] / groups});
  }
  return in_format_of(input, run(call).output.flatten(-2));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpnorm, library) {
  define_public<gated_rms_norm>(
      library,
      "gated_rms_norm(Tensor input, Tensor gate, SymInt[] normalized_shape, Tensor? weight=None, "
      "float? eps=None, *, str kind='silu', bool gate_first=False, int groups=1, "
      "bool round_before_scale=False, ScalarType? out_dtype=None) -> Tensor");
}

}  // namespace warpnorm::ops
