// LayerNorm and RMSNorm over dimension 1.
#include "ops/dispatch.h"
#include "ops/fused.h"
#include "ops/public/row_norms.h"

namespace warpnorm::ops {
namespace {

Tensor over_channels(Form form, const Tensor& input, const Tensor& weight, const Tensor& bias,
                     double eps) {
  Call call{.step = kStep<ChannelsFirstNorm>,
            .operands = {input, weight, bias},
            .form = form,
            .eps = eps,
            .dtype = norm_dtype(form == Form::Centered, input)};
  check_forward(call);
  if (input.dim() > 2 && input.sym_stride(1) != 1) return run(call).output;
  // Where a position's channels are adjacent, they are a row.
  call.step = kStep<RowNorm>;
  call.operands[kInput] = input.movedim(1, -1);
  return run(call).output.movedim(-1, 1);
}

Tensor channels_first_layer_norm(const Tensor& input, const OptionalTensor& weight,
                                 const OptionalTensor& bias, double eps) {
  return over_channels(Form::Centered, input, value(weight), value(bias), eps);
}

Tensor channels_first_rms_norm(const Tensor& input, const OptionalTensor& weight,
                               std::optional<double> eps, bool eps_is_floor) {
  return over_channels(eps_is_floor ? Form::Floored : Form::Uncentered, input,
                       rms_weight(input, weight), {}, rms_eps(input, eps));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpnorm, library) {
  define_public<channels_first_layer_norm>(
      library,
      "channels_first_layer_norm(Tensor input, Tensor? weight=None, Tensor? bias=None, "
      "float eps=1e-05) -> Tensor");
  define_public<channels_first_rms_norm>(
      library,
      "channels_first_rms_norm(Tensor input, Tensor? weight=None, float? eps=None, *, "
      "bool eps_is_floor=False) -> Tensor");
}

}  // namespace warpnorm::ops
