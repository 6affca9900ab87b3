// Cross-entropy, alone or with the linear layer before it.
#include <ATen/autocast_mode.h>

#include "ops/checks.h"
#include "ops/loss/loss.h"
#include "ops/public/op.h"

namespace warpnorm {
namespace {

loss::Loss loss_of(const Tensor& input, const Tensor& target, int64_t ignore_index, Name reduction,
                   double label_smoothing, double scale, std::optional<double> softcap) {
  TORCH_CHECK_VALUE(reduction == "mean" || reduction == "sum" || reduction == "none",
                    "warpnorm: reduction must be 'mean', 'sum' or 'none', but is '", reduction,
                    "'");
  check_dense("target", target);
  check_storage("target", target);
  const bool integral = at::isIntegralType(target.scalar_type(), /*includeBool=*/false);
  const Tensor indices = integral ? target.to(at::kLong) : target;
  Tensor factor;
  if (reduction == "mean") {
    factor = (indices != ignore_index).sum().to(accumulator_type(input.scalar_type())).reciprocal();
  }
  return {indices, factor, reduction != "none", ignore_index, label_smoothing, scale, softcap};
}

// The type in which torch's linear would compute.
ScalarType linear_dtype(const Tensor& input, const Tensor& weight, const Tensor& bias) {
  const c10::DeviceType device = input.device().type();
  const ScalarType own = input.scalar_type();
  if (own != at::kDouble && at::autocast::is_autocast_available(device) &&
      at::autocast::is_autocast_enabled(device)) {
    return at::autocast::get_autocast_dtype(device);
  }
  for (const auto& [name, tensor] : {std::pair{"weight", weight}, {"bias", bias}}) {
    TORCH_CHECK(!tensor.defined() || tensor.scalar_type() == own, "warpnorm: ", name, " is ",
                tensor.scalar_type(), ", but input is ", own);
  }
  return own;
}

}  // namespace

WARPNORM_OP(Tensor, cross_entropy, (Tensor, input), (Tensor, target),
            (FirstKeyword<int64_t>, ignore_index, -100), (Name, reduction, "mean"),
            (double, label_smoothing, 0.0), (double, scale, 1.0),
            (std::optional<double>, softcap, None)) {
  return loss::run(loss_of(input, target, ignore_index, reduction, label_smoothing, scale, softcap),
                   input);
}

WARPNORM_OP(Tensor, linear_cross_entropy, (Tensor, input), (Tensor, weight), (Tensor, target),
            (OptionalTensor, bias, None), (FirstKeyword<int64_t>, ignore_index, -100),
            (Name, reduction, "mean"), (double, label_smoothing, 0.0), (double, scale, 1.0),
            (std::optional<double>, softcap, None)) {
  return loss::run(
      loss_of(input, target, ignore_index, reduction, label_smoothing, scale, softcap),
      loss::Head{input, weight, value(bias), linear_dtype(input, weight, value(bias))});
}

}  // namespace warpnorm
