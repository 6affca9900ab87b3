#include <ATen/ops/_assert_async.h>
#include <ATen/ops/ones.h>

#include <numeric>

#include "core/loss.h"
#include "ops/allocation.h"
#include "ops/checks.h"
#include "ops/layouts.h"
#include "ops/loss/loss.h"
#include "ops/runtime.h"

namespace warpnorm::ops::loss {
namespace {

void check_beside(const char* name, const Tensor& tensor, const Tensor& input) {
  check_dense(name, tensor);
  check_storage(name, tensor);
  TORCH_CHECK(tensor.device() == input.device(), "warpnorm: ", name, " is on ", tensor.device(),
              ", but input is on ", input.device());
}

// Sizes that a compiler does not know are checked when they are, with no guard.
bool has_shape(const Tensor& tensor, c10::SymIntArrayRef shape) {
  return std::ranges::equal(tensor.sym_sizes(), shape, [](const auto& a, const auto& b) {
    return a.sym_eq(b).expect_true(__FILE__, __LINE__);
  });
}

// `columns` names the input's second dimension.
void check_rows(const Loss& loss, const Tensor& input, const char* columns) {
  const OperandCheck checked("input", input);
  TORCH_CHECK_VALUE(input.dim() == 2, "warpnorm: input must have shape [rows, ", columns,
                    "], but has ", input.sym_sizes());
  const c10::SymInt rows = input.sym_size(0);
  check_beside("target", loss.target, input);
  TORCH_CHECK_TYPE(loss.target.scalar_type() == at::kLong,
                   "warpnorm: target must hold class indices, of an integer type, but is ",
                   loss.target.scalar_type());
  TORCH_CHECK_VALUE(has_shape(loss.target, rows), "warpnorm: expected target of shape [", rows,
                    "] for input of shape ", input.sym_sizes(), ", but got ",
                    loss.target.sym_sizes());
  TORCH_CHECK_VALUE(loss.label_smoothing >= 0 && loss.label_smoothing <= 1,
                    "warpnorm: label_smoothing must be between 0 and 1, but is ",
                    loss.label_smoothing);
  TORCH_CHECK_VALUE(std::isfinite(loss.scale), "warpnorm: scale must be finite, but is ",
                    loss.scale);
  const double cap = loss.softcap.value_or(1);
  TORCH_CHECK_VALUE(cap > 0 && std::isfinite(cap),
                    "warpnorm: softcap must be positive and finite, or None, but is ", cap);
  if (!loss.factor.defined()) return;
  check_beside("factor", loss.factor, input);
  const ScalarType wide = accumulator_type(input.scalar_type());
  TORCH_CHECK(loss.factor.scalar_type() == wide &&
                  (loss.factor.dim() == 0 || (!loss.summed && has_shape(loss.factor, rows))),
              "warpnorm: factor must be ", wide, ", and broadcast to the result");
}

LossArguments arguments_of(const Loss& loss, const Tensor& logits, const Tensor& stats,
                           Layouts& layouts) {
  LossArguments args;
  const Rows rows = layouts.rows(logits, 1);
  args.types = {rows.dtype};
  args.rows = logits.size(0);
  args.classes = logits.size(1);
  args.logits = rows;
  args.stride = args.rows == 1 ? args.classes : rows.strides[0];
  args.targets = static_cast<const int64_t*>(layouts.array(loss.target).data);
  args.ignore_index = loss.ignore_index;
  // The rate is positive, so the highest level has the highest score.
  const double rate = loss.softcap.value_or(loss.scale == 0 ? 1 : std::abs(loss.scale));
  args.capped = loss.softcap.has_value();
  args.gain = loss.scale / rate;
  args.rate = rate;
  args.rate_log2e = rate * kLog2E;
  args.scale = loss.scale;
  args.smoothing = loss.label_smoothing;
  args.inverse_classes = 1 / static_cast<double>(args.classes);
  args.stats = layouts.array(stats).data;
  return args;
}

// torch's sum on a CPU would depend on the number of threads.
Tensor sum_of(const Tensor& losses) {
  if (!losses.is_cpu()) return losses.sum();
  const Tensor wide = losses.to(at::kDouble);
  const double* first = wide.const_data_ptr<double>();
  return allocate(losses, {}, losses.scalar_type())
      .fill_(std::accumulate(first, first + wide.numel(), 0.0));
}

}  // namespace

void check(const Loss& loss, const Tensor& logits) { check_rows(loss, logits, "classes"); }

void check(const Loss& loss, const Head& head) {
  const auto& [input, weight, bias, dtype] = head;
  check_rows(loss, input, "features");
  for (const auto& [name, tensor] :
       {std::pair{"input", input}, {"weight", weight}, {"bias", bias}}) {
    if (!tensor.defined()) continue;
    const OperandCheck checked(name, tensor);
    const ScalarType own = tensor.scalar_type();
    TORCH_CHECK(own == dtype || (is_half(dtype) && own != at::kDouble), "warpnorm: ", name, " is ",
                own, ", but the logits are ", dtype);
  }
  check_beside("weight", weight, input);
  TORCH_CHECK_VALUE(weight.dim() == 2 && has_shape(weight, {weight.sym_size(0), input.sym_size(1)}),
                    "warpnorm: expected weight of shape [classes, ", input.sym_size(1),
                    "] for input of shape ", input.sym_sizes(), ", but got ", weight.sym_sizes());
  if (!bias.defined()) return;
  check_beside("bias", bias, input);
  TORCH_CHECK_VALUE(has_shape(bias, weight.sym_size(0)), "warpnorm: expected bias of shape [",
                    weight.sym_size(0), "] for weight of shape ", weight.sym_sizes(), ", but got ",
                    bias.sym_sizes());
}

void check_range(const Loss& loss, int64_t classes) {
  const Tensor& target = loss.target;
  if (!target.is_cpu()) {
    at::_assert_async((((target >= 0) & (target < classes)) | (target == loss.ignore_index)).all(),
                      "warpnorm: a target is out of range: it is neither a class nor ignore_index");
    return;
  }
  const auto targets = target.accessor<const int64_t, 1>();
  for (int64_t row = 0; row < targets.size(0); ++row) {
    const int64_t each = targets[row];
    TORCH_CHECK_INDEX((each >= 0 && each < classes) || each == loss.ignore_index,
                      "warpnorm: target ", each, " of row ", row, " is out of range for ", classes,
                      " classes, and ignore_index is ", loss.ignore_index);
  }
}

void launch_forward(const Loss& loss, const Tensor& logits, const Tensor& losses,
                    const Tensor& stats) {
  if (logits.numel() == 0) {
    losses.zero_();
    stats.zero_();
    return;
  }
  Layouts layouts;
  LossArguments args = arguments_of(loss, logits, stats, layouts);
  args.losses = losses.mutable_data_ptr();
  run_kernel(&Kernels::loss, false, args, logits);
}

void launch_backward(const Loss& loss, const Tensor& logits, const Tensor& stats,
                     const Tensor& grad_logits) {
  if (logits.numel() == 0) return;
  Layouts layouts;
  LossArguments args = arguments_of(loss, logits, stats, layouts);
  const Tensor factor = loss.factor.defined() ? loss.factor : at::ones({}, stats.options());
  args.grad_losses = array_of(factor).data;
  args.grad_stride = factor.dim() == 0 ? 0 : factor.stride(0);
  args.grad_logits = array_of(grad_logits);
  run_kernel(&Kernels::loss, true, args, logits);
}

Tensor reduced(const Loss& loss, const Tensor& losses) {
  const Tensor result = loss.summed ? sum_of(losses) : losses;
  return loss.factor.defined() ? result.mul_(loss.factor) : result;
}

Tensor allocate_result(const Loss& loss, const Tensor& input) {
  return allocate(input, input.sym_sizes().slice(0, loss.summed ? 0 : 1),
                  accumulator_type(input.scalar_type()));
}

Pair forward(const Loss& loss, const Tensor& logits) {
  check(loss, logits);
  const ScalarType wide = accumulator_type(logits.scalar_type());
  const Tensor stats = allocate(logits, {logits.sym_size(0), kLossStats}, wide);
  if (logits.is_meta()) return {allocate_result(loss, logits), stats};
  const Tensor losses = allocate(logits, logits.sym_size(0), wide);
  launch_forward(loss, logits, losses, stats);
  check_range(loss, logits.size(1));  // After the kernels, which bear any target.
  return {reduced(loss, losses), stats};
}

Tensor backward(const Loss& loss, const Tensor& logits, const Tensor& stats) {
  check(loss, logits);
  OperandCheck("input", logits).statistics(stats, {logits.sym_size(0), kLossStats});
  Tensor grad_logits = allocate(logits, logits.sym_sizes(), logits.scalar_type());
  if (!logits.is_meta()) launch_backward(loss, logits, stats, grad_logits);
  return grad_logits;
}

}  // namespace warpnorm::ops::loss
