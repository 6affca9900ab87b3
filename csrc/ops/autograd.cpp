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

// What a node keeps besides tensors, as values that compiled autograd can hash.
struct Record {
  Call call;          // Without its operands, and with the dtype of the input's gradient.
  int64_t edges = 0;  // A bit for each slot that held a differentiable operand.

  void for_each_field(const auto& f) {
    std::apply(
        [&](auto&... field) { (f(field), ...); },
        std::tie(edges, call.step, call.form, call.size, call.activation, call.eps, call.dtype));
    for (double& option : call.options) f(option);
  }

  c10::IValue packed() {
    std::vector<c10::IValue> values;
    values.reserve(kFields);
    for_each_field([&]<typename T>(const T& field) { values.emplace_back(Packed<T>(field)); });
    return c10::ivalue::Tuple::create(std::move(values));
  }

  static Record unpacked(const c10::IValue& tuple) {
    Record record;
    const c10::IValue* next = tuple.toTupleRef().elements().begin();
    record.for_each_field([&]<typename T>(T& field) { field = T(next++->to<Packed<T>>()); });
    return record;
  }

 private:
  static constexpr size_t kFields = 7 + kOptions;
  template <typename T>
  using Packed = std::conditional_t<std::is_enum_v<T> || std::is_integral_v<T>, int64_t, T>;
};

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
  const Declaration& step = call.declaration();
  const Tensor &grad_output = call.operands[kGradOutput], &grad_summed = call.operands[kGradSummed];
  if (!grad_output.defined()) {
    const Tensor grad = std::exchange(call.operands[kGradSummed], {});
    return grad.defined() ? plain_sum_backward(call, grad) : Gradients{};
  }
  if (!call.input().defined()) return {run(transpose_of(call)).output};  // The step is linear.
  if (at::GradMode::is_enabled() || transforms_active() || is_dual_or_batched(grad_output) ||
      is_dual_or_batched(grad_summed)) {
    if (!summed) return plain_backward(call, stats, wanted);
    // First as far as the sum, which is in the input's slot, and from there to the addends.
    bool through_sum = false;
    for (const int slot : step.addends) through_sum |= std::exchange(wanted[slot], false);
    wanted[kInput] = through_sum;
    Gradients gradients = plain_backward(call, stats, wanted);
    if (!through_sum) return gradients;
    const Gradients parts = plain_sum_backward(call, gradients[kInput]);
    for (const int slot : step.addends) gradients[slot] = parts[slot];
    return gradients;
  }
  if (!wanted[kInput]) call.dtype = call.input().scalar_type();
  const at::AutoDispatchBelowADInplaceOrView below;
  Gradients gradients = dispatch_backward(call, stats, wanted);
  for (const int slot : step.addends) {
    if (call.shares_gradient() && !gradients[slot].defined()) gradients[slot] = gradients[kInput];
  }
  return gradients;
}

struct FusedFunction : torch::autograd::Function<FusedFunction> {
  struct Pending {
    const Call& call;
    Tensor stats;
  };

  // The operands are there for autograd to see: one for each slot that may have a gradient.
  static variable_list forward(AutogradContext* context, Pending* pending,
                               const auto&... /*operands*/) {
    const Call& call = pending->call;
    auto [output, summed, stats] = run_below_autograd(call, true);
    Record record{{call.step,
                   {},
                   call.form,
                   call.size,
                   call.activation,
                   call.eps,
                   call.options,
                   call.input().scalar_type()}};
    variable_list saved(kBranch + 2);  // By slot, and then the statistics.
    for (int slot = 0; slot < kOperands; ++slot) {
      const Declaration::Slot& declared = call.declaration().operands[slot];
      const Tensor& operand = call.operands[slot];
      if (declared.saved) saved[slot] = slot == kInput && summed.defined() ? summed : operand;
      if (declared.differentiable && operand.defined()) record.edges |= int64_t{1} << slot;
    }
    if (call.scales() && call.operands[BranchScale::slot].requires_grad()) {
      saved[kBranch] = call.input();
    }
    if (call.step == kStep<Rotary> &&
        (call.operands[Cos::slot].requires_grad() || call.operands[Sin::slot].requires_grad())) {
      saved[kInput] = call.input();
    }
    saved.back() = pending->stats = std::move(stats);
    context->save_for_backward(std::move(saved));
    context->saved_data["record"] = record.packed();
    context->set_materialize_grads(false);
    return summed.defined() ? variable_list{output, summed} : variable_list{output};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list saved = context->get_saved_variables();
    auto [call, edges] = Record::unpacked(context->saved_data["record"]);
    std::move(saved.begin(), saved.end() - 1, call.operands.begin());
    const bool summed = grads.size() == 2;
    call.operands[kGradOutput] = densified(grads[0]);
    if (summed) call.operands[kGradSummed] = densified(grads[1]);

    Wanted wanted{};  // Autograd skips absent tensors when it numbers them.
    for (int slot = 0, edge = 0; slot < kGradients; ++slot) {
      wanted[slot] = (edges >> slot & 1) != 0 && context->needs_input_grad(edge++);
    }
    if (!wanted[BranchScale::slot]) call.operands[kBranch].reset();
    Gradients gradients = any_backward(call, saved.back(), wanted, summed);
    variable_list result(1 + kGradients);  // For `pending`, and for each operand.
    for (int slot = 0; slot < kGradients; ++slot) {
      if (wanted[slot]) result[1 + slot] = std::move(gradients[slot]);
    }
    return result;
  }
};

}  // namespace

Results record_forward(const Call& call, bool keep_stats) {
  // A fused op would drop a tangent without a word.
  TORCH_CHECK_NOT_IMPLEMENTED(std::ranges::none_of(call.operands, is_dual_or_batched),
                              "warpnorm: forward-mode AD needs the public ops, not private ones");
  if (!records_gradient(call.operands)) return run_below_autograd(call, keep_stats);
  const Declaration& step = call.declaration();
  for (int slot = 0; slot < kOperands; ++slot) {
    if (step.operands[slot].differentiable && !step.quantizes) continue;
    if (records_gradient(call.operands[slot])) check_forward(call);  // Which refuses it.
  }
  const auto edge = [&](int slot) {
    return step.operands[slot].differentiable ? optional(call.operands[slot]) : std::nullopt;
  };
  FusedFunction::Pending pending{call, {}};
  variable_list out = [&]<int... Slot>(std::integer_sequence<int, Slot...>) {
    return FusedFunction::apply(&pending, edge(Slot)...);
  }(std::make_integer_sequence<int, kGradients>());
  out.resize(2);
  keep_stats |= step.family == Family::Channels;
  return {std::move(out[0]), std::move(out[1]), keep_stats ? std::move(pending.stats) : Tensor()};
}

}  // namespace warpnorm::ops
