// One autograd node for every step. Where the backward kernel cannot serve (derivatives of a
// gradient, batched or dual gradients), the plain definition is differentiated instead.
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/fused.h"
#include "ops/geometry.h"

namespace warpnorm::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// A Call's settings as plain values, which compiled autograd can hash, and which operands it had.
c10::IValue saved_settings(const Call& call, int64_t edges) {
  return c10::ivalue::Tuple::create(std::vector<c10::IValue>{
      edges, call.step, static_cast<int>(call.form), call.size, static_cast<int>(call.activation),
      call.input().scalar_type(), call.eps, call.options[0], call.options[1], call.options[2],
      call.options[3]});
}

Call restored_call(c10::ArrayRef<c10::IValue> saved) {
  Call call{.step = static_cast<int>(saved[1].toInt()),
            .form = static_cast<Form>(saved[2].toInt()),
            .size = saved[3].toSymInt(),
            .activation = static_cast<Activation>(saved[4].toInt()),
            .eps = saved[6].toDouble(),
            .dtype = saved[5].toScalarType()};
  for (int i = 0; i < kOptions; ++i) call.options[i] = saved[7 + i].toDouble();
  return call;
}

// Autograd may hand a dense result a sparse gradient, as a sparse embedding or gather makes.
Tensor densified(const Tensor& grad) {
  return !grad.defined() || is_dense(grad) ? grad : grad.to_dense();
}

// They are themselves differentiable if gradient mode is on.
Gradients plain_backward(Call call, const Tensor& stats, const Wanted& wanted) {
  const Types types = check_backward(call, stats);
  const bool create_graph = at::GradMode::is_enabled();
  const Tensor grad_output = call.operands[kGradOutput];
  call.dtype = grad_output.scalar_type();
  if (call.form == Form::Given) {  // From the saved copy: the running ones may have moved since.
    call.operands[GivenMean::slot] = stats.select(2, kPivot);
    call.operands[GivenVariance::slot] = stats.select(2, kVariance);
  }

  const at::AutoGradMode recording(true);
  variable_list targets;
  for (int slot = 0; slot < kGradients; ++slot) {
    // A view of its own keeps each gradient partial when inputs coincide or depend on each other.
    Tensor& operand = call.operands[slot];
    if (wanted[slot]) operand = targets.emplace_back(operand.view_as(operand));
  }
  Gradients gradients;
  if (targets.empty()) return gradients;
  const variable_list found =
      torch::autograd::grad({geometry_of(call).plain(call, types, true).output}, targets,
                            {grad_output}, create_graph, create_graph);
  for (int slot = 0, next = 0; slot < kGradients; ++slot) {
    if (wanted[slot]) gradients[slot] = found[next++];
  }
  return gradients;
}

Gradients any_backward(Call& call, const Tensor& stats, Wanted wanted, bool summed) {
  const Tensor &grad_output = call.operands[kGradOutput], &grad_summed = call.operands[kGradSummed];
  if (!grad_output.defined()) {
    const Tensor grad = std::exchange(call.operands[kGradSummed], {});
    return grad.defined() ? plain_sum_backward(call, grad) : Gradients{};
  }
  if (at::GradMode::is_enabled() || transforms_active() || is_dual_or_batched(grad_output) ||
      is_dual_or_batched(grad_summed)) {
    if (summed) wanted[kInput] |= std::exchange(wanted[Residual::slot], false);
    Gradients gradients = plain_backward(call, stats, wanted);
    if (!summed || !wanted[kInput]) return gradients;
    const Gradients parts = plain_sum_backward(call, gradients[kInput]);
    for (const int slot : {kInput, Residual::slot}) gradients[slot] = parts[slot];
    return gradients;
  }
  if (!wanted[kInput]) call.dtype = call.input().scalar_type();
  const at::AutoDispatchBelowADInplaceOrView below;
  Gradients gradients = dispatch_backward(call, stats, wanted);
  Tensor& added = gradients[Residual::slot];
  if (call.declaration().shares_gradient && !added.defined()) added = gradients[kInput];
  return gradients;
}

struct FusedFunction : torch::autograd::Function<FusedFunction> {
  struct Pending {
    const Call& call;
    Tensor stats;
  };

  // The tensors are there for autograd to see. They are the call's differentiable operands.
  static variable_list forward(AutogradContext* context, const Tensor& /*input*/,
                               const OptionalTensor& /*first*/, const OptionalTensor& /*second*/,
                               const OptionalTensor& /*third*/, const OptionalTensor& /*fourth*/,
                               Pending* pending) {
    const Call& call = pending->call;
    const at::AutoDispatchBelowADInplaceOrView below;
    auto [output, summed, stats] = dispatch_forward(call, true);
    variable_list saved(kGradients + 1);
    int64_t edges = 0;
    for (int slot = 0; slot < kGradients; ++slot) {
      const Declaration::Slot& declared = call.declaration().operands[slot];
      const Tensor& operand = call.operands[slot];
      if (declared.saved) saved[slot] = slot == kInput && summed.defined() ? summed : operand;
      if (declared.differentiable && operand.defined()) edges |= int64_t{1} << slot;
    }
    saved.back() = pending->stats = std::move(stats);
    context->save_for_backward(std::move(saved));
    context->saved_data["settings"] = saved_settings(call, edges);
    context->set_materialize_grads(false);
    return summed.defined() ? variable_list{output, summed} : variable_list{output};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list saved = context->get_saved_variables();
    const auto& settings = context->saved_data["settings"].toTupleRef().elements();
    const int64_t edges = settings[0].toInt();
    Call call = restored_call(settings.asArrayRef());
    std::move(saved.begin(), saved.begin() + kGradients, call.operands.begin());
    const bool summed = grads.size() == 2;
    call.operands[kGradOutput] = densified(grads[0]);
    if (summed) call.operands[kGradSummed] = densified(grads[1]);

    Wanted wanted{};  // Autograd skips absent tensors when it numbers them.
    for (int slot = 0, edge = 0; slot < kGradients; ++slot) {
      wanted[slot] = (edges >> slot & 1) != 0 && context->needs_input_grad(edge++);
    }
    Gradients gradients = any_backward(call, saved.back(), wanted, summed);
    variable_list result(kGradients + 1);  // One for each argument of forward.
    for (int slot = 0; slot < kGradients; ++slot) {
      if (wanted[slot]) result[slot] = std::move(gradients[slot]);
    }
    return result;
  }
};

}  // namespace

Results record_forward(const Call& call, bool keep_stats) {
  // A fused op would drop a tangent without a word.
  TORCH_CHECK_NOT_IMPLEMENTED(std::ranges::none_of(call.operands, is_dual_or_batched),
                              "warpnorm: forward-mode AD needs the public ops, not private ones");
  if (!records_gradient(call.operands)) {
    const at::AutoDispatchBelowADInplaceOrView below;
    return dispatch_forward(call, keep_stats);
  }
  const Declaration& step = call.declaration();
  for (int slot = 0; slot < kOperands; ++slot) {
    if (step.operands[slot].differentiable && !step.quantizes) continue;
    if (records_gradient(call.operands[slot])) check_forward(call);  // Which refuses it.
  }
  const auto edge = [&](int slot) {
    return optional(step.operands[slot].differentiable ? call.operands[slot] : Tensor());
  };
  FusedFunction::Pending pending{call, {}};
  variable_list out =
      FusedFunction::apply(call.input(), edge(1), edge(2), edge(3), edge(4), &pending);
  out.resize(2);
  keep_stats |= step.family == Family::Channels;
  return {std::move(out[0]), std::move(out[1]), keep_stats ? std::move(pending.stats) : Tensor()};
}

}  // namespace warpnorm::ops
