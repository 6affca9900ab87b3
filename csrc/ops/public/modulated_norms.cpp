// Adaptive LayerNorm and RMSNorm, with and without a residual.
#include "ops/fused.h"
#include "ops/public/op.h"
#include "ops/public/row_norms.h"

namespace warpnorm::ops {
namespace {

Pair modulate(Call call, OptionalType out_dtype) {
  const Tensor& input = call.input();
  choose_dtype(call, out_dtype);
  check_dense("input", input);
  TORCH_CHECK(input.dim() > 0, "warpnorm: input must have at least one dimension");
  align_samples(call);
  const Results results = run(call);
  return {in_format_of(input, results.output), in_format_of(input, results.summed)};
}

}  // namespace
}  // namespace warpnorm::ops

namespace warpnorm {

WARPNORM_OP(Tensor, modulated_layer_norm, (Tensor, input), (Tensor, scale),
            (OptionalTensor, shift, None), (OptionalTensor, weight, None),
            (OptionalTensor, bias, None), (double, eps, 1e-05),
            (FirstKeyword<OptionalType>, out_dtype, None)) {
  return std::get<0>(modulate({.step = kStep<ModulatedNorm>,
                               .operands = {input, value(weight), value(bias), scale, value(shift)},
                               .form = Form::Centered,
                               .eps = eps},
                              out_dtype));
}

WARPNORM_OP(Pair, add_modulated_layer_norm, (Tensor, input), (TensorOrNone, residual),
            (Tensor, scale), (OptionalTensor, shift, None), (OptionalTensor, weight, None),
            (OptionalTensor, bias, None), (double, eps, 1e-05),
            (FirstKeyword<OptionalTensor>, branch_scale, None), (OptionalType, out_dtype, None)) {
  return modulate({.step = kStep<ModulatedSumNorm>,
                   .operands = {input, value(weight), value(bias), scale, value(shift), residual,
                                value(branch_scale)},
                   .form = Form::Centered,
                   .eps = eps},
                  out_dtype);
}

WARPNORM_OP(Tensor, modulated_rms_norm, (Tensor, input), (Tensor, scale),
            (OptionalTensor, shift, None), (OptionalTensor, weight, None),
            (std::optional<double>, eps, None), (FirstKeyword<OptionalType>, out_dtype, None)) {
  return std::get<0>(
      modulate({.step = kStep<ModulatedNorm>,
                .operands = {input, rms_weight(input, weight), {}, scale, value(shift)},
                .form = Form::Uncentered,
                .eps = rms_eps(input, eps)},
               out_dtype));
}

WARPNORM_OP(Pair, add_modulated_rms_norm, (Tensor, input), (TensorOrNone, residual),
            (Tensor, scale), (OptionalTensor, shift, None), (OptionalTensor, weight, None),
            (std::optional<double>, eps, None), (FirstKeyword<OptionalTensor>, branch_scale, None),
            (OptionalType, out_dtype, None)) {
  return modulate({.step = kStep<ModulatedSumNorm>,
                   .operands = {input,
                                rms_weight(input, weight),
                                {},
                                scale,
                                value(shift),
                                residual,
                                value(branch_scale)},
                   .form = Form::Uncentered,
                   .eps = rms_eps(input, eps)},
                  out_dtype);
}

}  // namespace warpnorm
