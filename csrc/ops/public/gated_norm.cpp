// RMSNorm with a gate.
#include "ops/fused.h"
#include "ops/nested.h"
#include "ops/public/op.h"
#include "ops/public/row_norms.h"

namespace warpnorm {

WARPNORM_OP(Tensor, gated_rms_norm, (Tensor, input), (Tensor, gate), (Shape, normalized_shape),
            (OptionalTensor, weight, None), (std::optional<double>, eps, None),
            (FirstKeyword<Name>, kind, "silu"), (bool, gate_first, False), (int64_t, groups, 1),
            (bool, round_before_scale, False), (OptionalType, out_dtype, None)) {
  const Shape shape = normalized_shape;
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
            .options = affine_options({}, 0, round_before_scale)};
  choose_dtype(call, out_dtype);
  // The step alone would take a weight for each sample.
  OperandCheck("input", call.input())
      .operand("weight", Extent::Column, call.operands[GroupWeight::slot], shape);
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

}  // namespace warpnorm
