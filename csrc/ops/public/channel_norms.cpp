// GroupNorm, InstanceNorm, BatchNorm and WeightNorm.
#include "ops/checks.h"
#include "ops/fused.h"
#include "ops/public/op.h"
#include "ops/running_stats.h"

namespace warpnorm::ops {
namespace {

// Running statistics are read if the form is Given, and else updated, last of all, so that a
// refused call leaves them alone.
Tensor normalise_channels(Call call, double momentum = 0) {
  Tensor &given_mean = call.operands[GivenMean::slot],
         &given_variance = call.operands[GivenVariance::slot];
  if (call.form == Form::Given) return run(call).output;
  TORCH_CHECK_VALUE(given_mean.defined() == given_variance.defined(),
                    "warpnorm: give both running_mean and running_var, or neither");
  if (!given_mean.defined()) return run(call).output;

  check_forward(call);
  const bool plain = needs_plain(call);
  const Tensor mean = std::exchange(given_mean, {}), variance = std::exchange(given_variance, {});
  const Tensor& input = call.input();
  if (input.sym_numel() == 0) return run(call).output;
  const RunningStats running{
      mean, variance, momentum,
      positions_of(input) * (call.form == Form::Group ? 1 : input.sym_size(0))};
  if (plain) {
    const PlainChannelNorm norm = plain_channel_norm(call);
    running.update(norm);
    return norm.output;
  }
  if (running.can_join(call)) {
    call.running = &running;
    return record_forward(call, /*keep_stats=*/false).output;
  }
  const Results results = dispatch_forward(call, /*keep_stats=*/true);
  // Autograd hears of the write where it does in torch: from instance_norm, and not batch_norm,
  // since torch's own saves these tensors and must survive a second batch.
  if (call.form == Form::Group) {
    for (const Tensor& written : {mean, variance}) written.unsafeGetTensorImpl()->bump_version();
  }
  running.update(results.stats);
  return results.output;
}

void check_several_values(const c10::SymInt& count, const Tensor& input) {
  TORCH_CHECK_VALUE(count != 1,
                    "warpnorm: expected more than 1 value per channel when training, but got input "
                    "of shape ",
                    input.sym_sizes());
}

}  // namespace
}  // namespace warpnorm::ops

namespace warpnorm {

WARPNORM_OP(Tensor, group_norm, (Tensor, input), (c10::SymInt, num_groups),
            (OptionalTensor, weight, None), (OptionalTensor, bias, None), (double, eps, 1e-05),
            (FirstKeyword<OptionalName>, activation, None)) {
  const c10::SymInt channels = channels_of(input);
  TORCH_CHECK(num_groups > 0, "warpnorm: num_groups must be positive, but is ", num_groups);
  if (num_groups == channels) check_several_values(input.sym_numel() / channels, input);
  Call call{.step = kStep<ChannelNorm>,
            .operands = {input, value(weight), value(bias)},
            .form = Form::Group,
            .size = std::move(num_groups),
            .activation = fused_activation(activation),
            .eps = eps};
  follow_autocast(call, "aten::group_norm");
  return run(call).output;
}

WARPNORM_OP(Tensor, batch_norm, (Tensor, input), (Written<'a'>, running_mean),
            (Written<'b'>, running_var), (OptionalTensor, weight, None),
            (OptionalTensor, bias, None), (bool, training, False), (double, momentum, 0.1),
            (double, eps, 1e-05), (FirstKeyword<OptionalName>, activation, None),
            (OptionalTensor, residual, None)) {
  const auto on = [&](const auto& convert) {
    const Tensor& shortcut = value(residual);
    return batch_norm(convert(input), running_mean, running_var, weight, bias, training, momentum,
                      eps, activation, optional(shortcut.defined() ? convert(shortcut) : shortcut));
  };
  if (input.is_mkldnn()) return on([](const Tensor& x) { return x.to_dense(); }).to_mkldnn();
  if (input.dim() == 1 && is_dense(input) && input.sym_numel() == 0) {
    // An empty batch that has lost its other dimensions, as torch allows.
    c10::SymInt channels = 0;
    for (const Tensor& each : {value(running_mean), value(weight), value(bias)}) {
      if (each.defined()) channels = each.sym_numel();
    }
    return on([&](const Tensor& x) { return x.view_symint({0, channels}); }).flatten();
  }
  c10::SymInt channels = channels_of(input);
  if (training) check_several_values(input.sym_size(0) * positions_of(input), input);
  TORCH_CHECK_VALUE(training ? eps > 0 : eps >= 0, "warpnorm: batch_norm's eps must be ",
                    training ? "positive in training" : "non-negative", ", but is ", eps);
  return normalise_channels({.step = kStep<ChannelNorm>,
                             .operands = {input, value(weight), value(bias), value(residual),
                                          value(running_mean), value(running_var)},
                             .form = training ? Form::Batch : Form::Given,
                             .size = std::move(channels),
                             .activation = fused_activation(activation),
                             .eps = eps,
                             .dtype = input.scalar_type()},
                            momentum);
}

WARPNORM_OP(Tensor, instance_norm, (Tensor, input), (Written<'a'>, running_mean, None),
            (Written<'b'>, running_var, None), (OptionalTensor, weight, None),
            (OptionalTensor, bias, None), (bool, use_input_stats, True), (double, momentum, 0.1),
            (double, eps, 1e-05), (FirstKeyword<OptionalName>, activation, None)) {
  check_dense("input", input);
  if (use_input_stats) check_several_values(positions_of(input), input);
  return normalise_channels(
      {.step = kStep<ChannelNorm>,
       .operands = {input, value(weight), value(bias), {}, value(running_mean), value(running_var)},
       .form = use_input_stats ? Form::Group : Form::Given,
       .size = channels_of(input),
       .activation = fused_activation(activation),
       .eps = eps,
       .dtype = input.scalar_type()},
      momentum);
}

// Seen as [outer, dim, inner], this is a batch norm with no mean.
WARPNORM_OP(Tensor, weight_norm, (Tensor, v), (Tensor, g), (std::optional<int64_t>, dim, 0)) {
  check_dense("g", g);
  OperandCheck("v", v).operand("g", Extent::Column, g, g.sym_sizes());
  const bool whole = dim.value_or(-1) == -1;
  const int64_t kept = whole ? -1 : c10::maybe_wrap_dim(dim.value_or(0), v.dim(), false);
  const c10::SymInt channels = whole ? 1 : v.sym_size(kept);
  TORCH_CHECK(g.sym_numel() == channels &&
                  (whole || g.dim() <= 1 || (g.dim() == v.dim() && g.sym_size(kept) == channels)),
              "warpnorm: expected g with one value for each of the ", channels,
              " norms of v of shape ", v.sym_sizes(), " along dim ", kept, ", but got shape ",
              g.sym_sizes());
  if (memory_format(v) != at::MemoryFormat::Contiguous && !transforms_active()) {
    const int64_t moved = kept == 1 ? v.dim() - 1 : kept > 1 ? kept - 1 : kept;
    return weight_norm(v.movedim(1, -1), g.flatten(), moved).movedim(-1, 1);
  }
  c10::SymDimVector shape = {1, channels, 1};
  for (int64_t d = 0; d < v.dim(); ++d) {
    if (d != kept) shape[d < kept ? 0 : 2] *= v.sym_size(d);
  }
  return normalise_channels({.step = kStep<ChannelNorm>,
                             .operands = {v.reshape_symint(shape), g.reshape_symint(channels)},
                             .form = Form::Length,
                             .size = channels,
                             .dtype = v.scalar_type()})
      .view_symint(v.sym_sizes());
}

}  // namespace warpnorm
