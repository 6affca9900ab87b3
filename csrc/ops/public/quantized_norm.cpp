// RMSNorm into fp8 or int8.
#include "ops/dispatch.h"
#include "ops/fused.h"
#include "ops/public/row_norms.h"

namespace warpnorm::ops {
namespace {

std::vector<Tensor> quantized_rms_norm(const Tensor& input, c10::SymIntArrayRef shape,
                                       const OptionalTensor& weight, std::optional<double> eps,
                                       const OptionalTensor& residual, double weight_offset,
                                       ScalarType dtype) {
  check_dense("input", input);
  const auto [codes, summed, scale] =
      run({.step = kStep<QuantizedNorm>,
           .operands = {input, rms_weight(input, weight), {}, value(residual)},
           .form = Form::Uncentered,
           .size = row_dims(input, shape),
           .eps = rms_eps(input, eps),
           .options = affine_options(value(weight), weight_offset, false),
           .dtype = dtype});
  std::vector<Tensor> results{codes, scale};
  // So that codes * scale broadcasts.
  for (size_t d = 1; d < shape.size(); ++d) results[1] = results[1].unsqueeze(-1);
  if (summed.defined()) results.push_back(summed);
  return results;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpnorm, library) {
  // A schema has no name for the default dtype, only its number.
  static const std::string schema = c10::str(
      "quantized_rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, "
      "float? eps=None, *, Tensor? residual=None, float weight_offset=0.0, ScalarType dtype=",
      static_cast<int>(at::kFloat8_e4m3fn), ") -> Tensor[]");
  define_public<quantized_rms_norm>(library, schema.c_str());
}

}  // namespace warpnorm::ops
