// RMSNorm into fp8 or int8.
#include "ops/fused.h"
#include "ops/public/op.h"
#include "ops/public/row_norms.h"

namespace warpnorm {

// A schema has no name for the default dtype, only its number.
static_assert(static_cast<int>(at::kFloat8_e4m3fn) == 24);

WARPNORM_OP(std::vector<Tensor>, quantized_rms_norm, (Tensor, input), (Shape, normalized_shape),
            (OptionalTensor, weight, None), (std::optional<double>, eps, None),
            (FirstKeyword<OptionalTensor>, residual, None), (double, weight_offset, 0.0),
            (ScalarType, dtype, 24)) {
  check_dense("input", input);
  const auto [codes, summed, scale] =
      run({.step = kStep<QuantizedNorm>,
           .operands = {input, rms_weight(input, weight), {}, value(residual)},
           .form = Form::Uncentered,
           .size = row_dims(input, normalized_shape),
           .eps = rms_eps(input, eps),
           .options = affine_options(value(weight), weight_offset, false),
           .dtype = dtype});
  std::vector<Tensor> results{codes, scale};
  // So that codes * scale broadcasts.
  for (size_t d = 1; d < normalized_shape.size(); ++d) results[1] = results[1].unsqueeze(-1);
  if (summed.defined()) results.push_back(summed);
  return results;
}

}  // namespace warpnorm
