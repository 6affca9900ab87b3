// Rotary embedding, alone or after an RMSNorm.
#include "ops/fused.h"
#include "ops/public/op.h"
#include "ops/public/row_norms.h"

namespace warpnorm {

WARPNORM_OP(Tensor, rotary, (Tensor, input), (Tensor, cos), (Tensor, sin),
            (FirstKeyword<bool>, interleaved, False), (OptionalType, out_dtype, None)) {
  return run({.step = kStep<Rotary>,
              .operands = {input, {}, cos, sin},
              .form = interleaved ? Form::Pairs : Form::Halves,
              .dtype = out_dtype.value_or(input.scalar_type())})
      .output;
}

WARPNORM_OP(Tensor, rotary_rms_norm, (Tensor, input), (Tensor, cos), (Tensor, sin),
            (OptionalTensor, weight, None), (std::optional<double>, eps, None),
            (FirstKeyword<bool>, interleaved, False), (double, weight_offset, 0.0),
            (bool, round_before_scale, False), (OptionalType, out_dtype, None)) {
  const Tensor scale = rms_weight(input, weight);
  Call call{.step = kStep<RotaryNorm>,
            .operands = {input, scale, cos, sin},
            .form = interleaved ? Form::Pairs : Form::Halves,
            .eps = rms_eps(input, eps)};
  choose_dtype(call, out_dtype);
  // The norm rounds to a half type of its own, not to one that only cos or sin has.
  const bool has_half = is_half(input.scalar_type()) || is_half(call.dtype) ||
                        (scale.defined() && is_half(scale.scalar_type()));
  call.options = affine_options(scale, weight_offset, round_before_scale && has_half);
  return run(call).output;
}

}  // namespace warpnorm
