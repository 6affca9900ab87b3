// Adaptive LayerNorm and RMSNorm.
#include "ops/fused.h"
#include "ops/public/op.h"
#include "ops/public/row_norms.h"

namespace warpnorm::ops {
namespace {

// Kernels take a scale and a shift of one shape, whose samples span adjacent dimensions. The usual
// ones are so already. Others are expanded, which copies nothing.
void align_samples(const Tensor& input, Tensor& scale, Tensor& shift) {
  const auto varies = [](const Tensor& tensor, int64_t d) {
    return tensor.defined() && -d <= tensor.dim() && tensor.sym_size(d) != 1;
  };
  c10::SymDimVector shape(input.sym_sizes());
  const auto keep_outside = [&](int64_t d, int64_t end, int64_t step) {
    for (; d != end && !varies(scale, d) && !varies(shift, d); d += step)
      shape[input.dim() + d] = 1;
  };
  keep_outside(-input.dim(), -1, 1);
  keep_outside(-2, -input.dim() - 1, -1);
  for (Tensor* each : {&scale, &shift}) {
    if (each->defined() && !each->sym_sizes().equals(shape)) *each = each->expand_symint(shape);
  }
}

Tensor modulate(bool centered, const Tensor& input, const Tensor& scale, const Tensor& shift,
                const Tensor& weight, const Tensor& bias, double eps, OptionalType out_dtype) {
  Call call{.step = kStep<ModulatedNorm>,
            .operands = {input, weight, bias, scale, shift},
            .form = centering(centered),
            .eps = eps};
  choose_dtype(call, out_dtype);
  OperandCheck check("input", call.input());
  TORCH_CHECK(input.dim() > 0, "warpnorm: input must have at least one dimension");
  const Shape width = input.sym_sizes().slice(input.dim() - 1);
  check.operand("scale", Extent::Sample, call.operands[Scale::slot], width)
      .operand("shift", Extent::Sample, call.operands[Shift::slot], width);
  align_samples(input, call.operands[Scale::slot], call.operands[Shift::slot]);
  return in_format_of(input, run(call).output);
}

}  // namespace
}  // namespace warpnorm::ops

namespace warpnorm {

WARPNORM_OP(Tensor, modulated_layer_norm, (Tensor, input), (Tensor, scale),
            (OptionalTensor, shift, None), (OptionalTensor, weight, None),
            (OptionalTensor, bias, None), (double, eps, 1e-05),
            (FirstKeyword<OptionalType>, out_dtype, None)) {
  return modulate(true, input, scale, value(shift), value(weight), value(bias), eps, out_dtype);
}

WARPNORM_OP(Tensor, modulated_rms_norm, (Tensor, input), (Tensor, scale),
            (OptionalTensor, shift, None), (OptionalTensor, weight, None),
            (std::optional<double>, eps, None), (FirstKeyword<OptionalType>, out_dtype, None)) {
  return modulate(false, input, scale, value(shift), rms_weight(input, weight), {},
                  rms_eps(input, eps), out_dtype);
}

}  // namespace warpnorm
