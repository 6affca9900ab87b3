// LayerNorm and RMSNorm over dimension 1.
#include "ops/fused.h"
#include "ops/public/op.h"
#include "ops/public/row_norms.h"

namespace warpnorm::ops {
namespace {

Tensor over_channels(Form form, const Tensor& input, const Tensor& weight, const Tensor& bias,
                     double eps) {
  Call call{.step = kStep<ChannelsFirstNorm>,
            .operands = {input, weight, bias},
            .form = form,
            .eps = eps};
  choose_dtype(call);
  check_forward(call);
  if (input.dim() > 2 && input.sym_stride(1) != 1) return run(call).output;
  // Where a position's channels are adjacent, they are a row.
  call.step = kStep<RowNorm>;
  call.operands[kInput] = call.input().movedim(1, -1);
  return run(call).output.movedim(-1, 1);
}

}  // namespace
}  // namespace warpnorm::ops

namespace warpnorm {

WARPNORM_OP(Tensor, channels_first_layer_norm, (Tensor, input), (OptionalTensor, weight, None),
            (OptionalTensor, bias, None), (double, eps, 1e-05)) {
  return over_channels(Form::Centered, input, value(weight), value(bias), eps);
}

WARPNORM_OP(Tensor, channels_first_rms_norm, (Tensor, input), (OptionalTensor, weight, None),
            (std::optional<double>, eps, None), (FirstKeyword<bool>, eps_is_floor, False)) {
  return over_channels(eps_is_floor ? Form::Floored : Form::Uncentered, input,
                       rms_weight(input, weight), {}, rms_eps(input, eps));
}

}  // namespace warpnorm
